// One slot's worth of a transfer, as the planners make it.
#ifndef CKPTD_CLIENT_PLAN_BATCH_H_
#define CKPTD_CLIENT_PLAN_BATCH_H_

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ckptd/link.pb.h"
#include "ckptd/manifest.pb.h"
#include "client/memory/memory.h"
#include "common/status.h"

namespace ckptd::client {

// All of its pieces are in one Memory. What it points to must outlive it.
struct Batch {
  v1::Request request;  // Without its slot.
  Memory* memory = nullptr;
  std::vector<Span> spans;               // For each piece, its place at this end.
  std::vector<const v1::Shard*> shards;  // For each piece, what it belongs to.
  uint64_t bytes = 0;
  uint64_t link_bytes = 0;
  std::vector<BlockForm> forms;  // In a put of encoded pieces, of their blocks.
  bool as_stored =
      false;  // The spans hold the pieces as they cross the link. A get's are on the host.

  // Either all of the pieces cross the link encoded, or none.
  bool needs_codec() const { return !as_stored && !request.pieces(0).block_sizes().empty(); }

  // The transfer's notes on where it goes, and on what the last node answered.
  uint32_t stripe = 0;
  size_t job = 0;   // Among those of the whole transfer.
  v1::Reply reply;  // With just the spot, a get's digests, or the bad pieces and their cause.

  // One node's notes on earlier tries.
  std::vector<const void*> broke_on;  // The route of each link whose NIC could not reach it.
  bool must_stage = false;
};

// Takes each batch as it fills up. A failure ends the planning.
using Emit = std::function<absl::Status(Batch batch)>;

// Where each piece starts in a put's slot, and then where a next would.
std::vector<uint64_t> OffsetsInPut(const v1::Request& request);
// Of a batch that needs the codec, whose pieces start at these offsets.
std::vector<PlacedBlock> PlaceBlocks(const Batch& batch, std::span<const uint64_t> offsets);

absl::Status ChangedBeforeCapture(const v1::Shard& shard);
absl::Status WrongWhereItLanded(const v1::Shard& shard);

// For the planners.
bool HasRoomFor(const Batch& batch, const Memory* memory);
void Append(Batch& batch, v1::Piece piece, const v1::Shard& shard, Memory* memory, Span span);
// Leaves the batch empty. One that is empty already is not emitted.
absl::Status EmitAs(v1::Request::Kind kind, Batch& batch, const Emit& emit);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_BATCH_H_
