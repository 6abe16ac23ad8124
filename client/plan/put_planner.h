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

// Whole blocks of a shard. The span's offset in its region is theirs in the shard.
struct PutSource {
  const v1::Shard* shard;
  uint64_t number;  // What the server calls the shard.
  Memory* memory;
  Span span;
  std::span<const Digest> digests;

  PutSource Blocks(uint64_t first, uint64_t count) const;
};

// Cuts shards at block boundaries, and packs small ones together.
class PutPlanner {
 public:
  explicit PutPlanner(Emit emit) : emit_(std::move(emit)) {}

  // With the `forms` of its blocks, it is put encoded, unless all of those are raw.
  absl::Status Add(const PutSource& source, std::span<const BlockForm> forms = {});
  absl::Status Flush();

 private:
  struct Open {
    Batch batch;
    uint64_t used = 0;
  };

  absl::Status Flush(Open& open);

  const Emit emit_;
  Open raw_;
  Open encoded_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_PUT_PLANNER_H_
