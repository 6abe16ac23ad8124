// Which bytes of a save go into which slot. Nothing here moves a byte.
#ifndef CKPTD_CLIENT_PLAN_PUT_PLANNER_H_
#define CKPTD_CLIENT_PLAN_PUT_PLANNER_H_

#include <cstdint>
#include <span>
#include <utility>

#include "client/plan/batch.h"
#include "common/digest.h"
#include "common/status.h"

namespace ckptd::client {

// Cuts shards at block boundaries, and packs small ones together.
class PutPlanner {
 public:
  explicit PutPlanner(Emit emit) : emit_(std::move(emit)) {}

  // `number` is what the server calls the shard, and `digests` are those of its blocks.
  absl::Status Add(const v1::Shard& shard, uint64_t number, Memory* memory, const Region& region,
                   std::span<const Digest> digests);
  absl::Status Flush();

 private:
  const Emit emit_;
  Batch batch_;
  uint64_t used_ = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_PUT_PLANNER_H_
