// Strided memory, seen as the bytes that it would have in row-major order.
#ifndef CKPTD_CLIENT_MEMORY_REGION_H_
#define CKPTD_CLIENT_MEMORY_REGION_H_

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "common/layout/box.h"
#include "common/layout/ranges.h"

namespace ckptd::client {

// Runs of `run` contiguous bytes, repeated along the axes.
struct Pattern {
  struct Axis {
    uint64_t count;
    int64_t stride;  // In bytes.

    auto operator<=>(const Axis&) const = default;
  };

  int64_t start = 0;
  uint64_t run = 0;
  std::vector<Axis> axes;  // Innermost first. Each has a count of at least 2.

  // Where `box` lies in an array of `shape`, whose strides are in elements, or empty if it is
  // dense. The box must have passed CheckBox, and the strides CheckStrides.
  static Pattern Of(const Box& box, const Shape& shape, const Shape& strides, uint32_t bits);

  auto operator<=>(const Pattern&) const = default;

  bool dense() const { return axes.empty(); }
  uint64_t bytes() const;
  // Where the byte at `position` of the row-major order is.
  int64_t OffsetOf(uint64_t position) const;
};

absl::Status CheckStrides(const Shape& shape, const Shape& strides, uint32_t bits);

struct Region {
  std::byte* base = nullptr;  // The CPU may not be able to touch it.
  Pattern pattern;

  std::byte* At(uint64_t position) const { return base + pattern.OffsetOf(position); }
  // From its lowest to beyond its highest. It must not be empty.
  Range Addresses() const;
};

// A range of a region's row-major order. The region must outlive it.
struct Span {
  const Region* region = nullptr;
  uint64_t offset = 0;
  uint64_t length = 0;

  static Span Whole(const Region& region) { return {&region, 0, region.pattern.bytes()}; }

  bool contiguous() const { return offset % region->pattern.run + length <= region->pattern.run; }
  // Of a contiguous span.
  std::span<std::byte> bytes() const { return {region->At(offset), length}; }

  // Calls `visit(position within the span, bytes)` for each contiguous part.
  template <typename Visit>
  void ForEachRun(const Visit& visit) const {
    const uint64_t run = region->pattern.run;
    for (uint64_t done = 0; done < length;) {
      const uint64_t part = std::min(length - done, run - (offset + done) % run);
      visit(done, std::span(region->At(offset + done), part));
      done += part;
    }
  }
};

// Each span's blocks are counted from its own start.
uint64_t CountBlocks(std::span<const Span> spans);
// Where each span starts in a Snapshot, and then where the last ends.
std::vector<uint64_t> SnapshotOffsets(std::span<const Span> spans);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_REGION_H_
