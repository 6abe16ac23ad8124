// Which bytes go into which slot. Plain values in, plain values out: nothing here moves a byte.
#ifndef CKPTD_CLIENT_CORE_PLAN_H_
#define CKPTD_CLIENT_CORE_PLAN_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ckptd/link.pb.h"
#include "ckptd/manifest.pb.h"
#include "client/memory/memory.h"
#include "common/digest.h"
#include "common/slot_layout.h"
#include "common/status.h"

namespace ckptd::client {

// One slot's worth of a transfer, all in one Memory. What it points to must outlive it.
struct Batch {
  v1::Request request;  // Without its slot.
  Memory* memory = nullptr;
  std::vector<Span> spans;               // For each piece, its place at this end.
  std::vector<const v1::Shard*> shards;  // For each piece, what it belongs to.
  uint64_t bytes = 0;

  // In a cluster.
  uint32_t stripe = 0;
  size_t job = 0;   // Among those of the whole move.
  v1::Reply reply;  // With just the spot, or the bad pieces and their cause.

  // The pipeline's notes on earlier tries.
  std::vector<const void*> broke_on;  // The route of each link that broke under it.
  bool must_stage = false;
};

// Takes each batch as it fills up. A failure ends the planning.
using Emit = std::function<absl::Status(Batch batch)>;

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

// Asks for just the bytes that are wanted, in pieces whose blocks fit a slot on the server.
class GetPlanner {
 public:
  // `kind` is GET or CHECK. In a cluster, each pack has a stripe, and a batch stays within one.
  GetPlanner(v1::Request::Kind kind, Emit emit, std::vector<uint32_t> pack_stripes = {})
      : kind_(kind), emit_(std::move(emit)), pack_stripes_(std::move(pack_stripes)) {}

  // The bytes at `from` in a stored shard belong in a region that has as many. This asks for those
  // of the span `to`. A CHECK does not touch the region.
  absl::Status Add(const v1::Shard& stored, uint64_t number, const Pattern& from, Memory* memory,
                   const Span& to);
  absl::Status Flush();

 private:
  struct Open {
    Batch batch;
    ReadLayout layout;
  };

  absl::Status Flush(uint32_t stripe, Open& open);
  // The largest piece from `position` on, of up to `most` bytes, that the slot has room for, which
  // is then taken. `start` is where the extent begins in its shard.
  static std::optional<v1::Piece> Take(ReadLayout& layout, const Pattern& from, uint64_t position,
                                       uint64_t most, const v1::Extent& extent, uint64_t start);

  const v1::Request::Kind kind_;
  const Emit emit_;
  const std::vector<uint32_t> pack_stripes_;
  std::map<uint32_t, Open> open_;  // By stripe.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CORE_PLAN_H_
