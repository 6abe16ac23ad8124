// Which stored bytes go where in a restore. It moves nothing.
#ifndef CKPTD_CLIENT_PLAN_RESTORE_PLAN_H_
#define CKPTD_CLIENT_PLAN_RESTORE_PLAN_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/memory/memory_map.h"
#include "client/memory/memory_ranges.h"
#include "client/plan/manifest_index.h"
#include "client/plan/view.h"
#include "common/layout/shard.h"

namespace ckptd::client {

// The part of a stored shard that one view wants.
struct ShardRead {
  const ManifestIndex::Stored* stored;
  Pattern from;
  Memory* memory = nullptr;
  Region to;
  const View* view = nullptr;
  uint64_t first_block = stored->shard.first_block();  // At hand, for sorting.
  // Another view may have some of its memory. It is set only if the plan has differences.
  bool overlaps = false;

  bool whole() const { return from.bytes() == ShardBytes(stored->shard); }
};

// It points into the index and the views.
struct RestorePlan {
  // In the order they were saved in, so that neighbours on disk share a read.
  std::vector<ShardRead> reads;
  MemoryRanges memory_ranges;
  uint64_t tied_bytes = 0;  // Of views that share their memory with another, which is filled once.
};

// Fails unless the shards fill every view, but for those whose names are `missing`, which is
// sorted.
absl::StatusOr<RestorePlan> PlanRestore(const State& views, const ManifestIndex& shards,
                                        const std::vector<std::string>& missing,
                                        MemoryMap& memories);
// Every stored byte, to nowhere.
RestorePlan PlanVerify(const ManifestIndex& shards);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_RESTORE_PLAN_H_
