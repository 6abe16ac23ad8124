// A named part of a tensor in the caller's memory.
#ifndef CKPTD_CLIENT_PLAN_VIEW_H_
#define CKPTD_CLIENT_PLAN_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "ckptd/manifest.pb.h"
#include "client/memory/memory_map.h"
#include "client/memory/region.h"
#include "common/layout/box.h"

namespace ckptd::client {

// Where a box of a tensor lies among the bytes of a shard that contains it.
Pattern PatternOf(const Box& box, const v1::Shard& shard, const Shape& strides);

struct View {
  // What it is. A per-rank view's rank is 0 until an operation sets it.
  std::shared_ptr<const v1::Shard> shard;
  std::byte* data = nullptr;
  Shape strides;  // Empty: dense.
  std::optional<int32_t> of_rank;
  bool may_differ = false;
  bool copy = false;
  std::shared_ptr<const void> keep_alive;

  Region RegionOf(const Box& box) const { return {data, PatternOf(box, *shard, strides)}; }
  Region Whole() const;
};

using State = std::vector<View>;

// The error names the view.
absl::Status CheckView(const View& view);

// For one operation, since it remembers what memory is mapped.
class MemoryLocator {
 public:
  explicit MemoryLocator(MemoryMap& memories) : memories_(memories) {}

  // Finds the memory that a region of the view is in.
  absl::StatusOr<Memory*> Locate(const View& view, const Region& region);

 private:
  absl::StatusOr<Memory*> Find(const std::byte* address);

  MemoryMap& memories_;
  Mapping last_;
};

// Gives each per-rank view its rank.
State ForRank(State state, int32_t rank);

// Checks that the views of each name agree, and with `whole` that they cover it exactly.
absl::Status CheckState(const State& state, bool whole);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_VIEW_H_
