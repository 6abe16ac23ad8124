// Where and how a shard's bytes are stored.
//
// A manifest lists a shard's extents. Only this file does arithmetic on them. Everything that reads
// stored bytes, be it for a restore, a scrub, a repair or an incremental save, asks ReadsOf.
#ifndef CKPTD_COMMON_LAYOUT_EXTENTS_H_
#define CKPTD_COMMON_LAYOUT_EXTENTS_H_

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "ckptd/manifest.pb.h"
#include "common/layout/ranges.h"
#include "common/status.h"

namespace ckptd {

// What each block takes in its pack. Empty if all are raw.
using BlockSizes = absl::InlinedVector<uint32_t, 4>;

// One read of a pack, and the whole blocks of a shard that it gives.
struct PackRead {
  uint32_t pack;         // By its place in the manifest's root.
  Range stored;          // In the pack.
  Range bytes;           // In the shard.
  uint64_t first_block;  // Where the digests of `bytes` start in the manifest's.
  BlockSizes block_sizes{};

  bool encoded() const { return !block_sizes.empty(); }
  // The least of this read that gives `wanted`, which must lie within `bytes`.
  PackRead Covering(Range wanted) const;
  // The most of this read, from its start, that takes up to `limit` stored bytes. It may be empty.
  PackRead Prefix(uint64_t limit) const;

  bool operator==(const PackRead&) const = default;
};

using PackReads = absl::InlinedVector<PackRead, 1>;

inline constexpr Range kWholeShard = {0, UINT64_MAX};

// The reads that give those of the `wanted` bytes that the shard has, in order. None spans two
// extents, or gives more than `max_bytes`, which is at least a block. The shard must have passed
// CheckExtents.
PackReads ReadsOf(const v1::Shard& shard, Range wanted = kWholeShard,
                  uint64_t max_bytes = UINT64_MAX);

// Records where the shard's next bytes are stored. If they are encoded, there are `length` of them.
void AppendExtent(v1::Shard& shard, uint32_t pack, Range stored,
                  std::span<const uint32_t> block_sizes = {}, uint64_t length = 0);

// What the extent takes of its pack.
Range StoredRangeOf(const v1::Extent& extent);

// Checks that a stored shard's extents hold its bytes, each in whole blocks but for the last.
// It checks the shard's differences too.
absl::Status CheckExtents(const v1::Shard& shard);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_EXTENTS_H_
