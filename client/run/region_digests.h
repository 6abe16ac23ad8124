// Hashing the regions of a restore's reads where they are. Those of a call are in one Memory.
#ifndef CKPTD_CLIENT_RUN_REGION_DIGESTS_H_
#define CKPTD_CLIENT_RUN_REGION_DIGESTS_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/plan/restore_plan.h"

namespace ckptd::client {

// Of each region's blocks.
absl::StatusOr<std::vector<std::vector<Digest>>> HashBlocksOf(
    Memory& memory, std::span<const ShardRead* const> reads);
// Of each region, as if it were a shard.
absl::StatusOr<std::vector<Digest>> HashRegions(Memory& memory,
                                                std::span<const ShardRead* const> reads);

struct ExpectedDigests {
  std::vector<const ShardRead*> reads;
  std::vector<Digest> digests{};

  void Add(const ShardRead* read, Digest digest);
  // The first whose region has another digest, or null.
  absl::StatusOr<const ShardRead*> FirstWrong(Memory& memory) const;
  // DataLoss if there is one.
  absl::Status Check(Memory& memory) const;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_REGION_DIGESTS_H_
