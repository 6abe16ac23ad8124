#include "client/plan/put_planner.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"

namespace ckptd::client {

absl::Status PutPlanner::Add(const v1::Shard& shard, uint64_t number, Memory* memory,
                             const Region& region, std::span<const Digest> digests) {
  const uint64_t bytes = region.pattern.bytes();
  for (uint64_t at = 0; at < bytes;) {
    const uint64_t room = kSlotBytes - used_;
    const uint64_t length = bytes - at <= room ? bytes - at : RoundDown(room, kBlockBytes);
    if (length == 0 || !HasRoomFor(batch_, memory)) {
      RETURN_IF_ERROR(Flush());
      continue;
    }
    v1::Piece piece;
    piece.set_shard(number);
    piece.set_offset(at);
    piece.set_length(length);
    Append(batch_, std::move(piece), shard, memory, {&region, at, length});
    absl::StrAppend(batch_.request.mutable_digests(),
                    AsBytes(digests.subspan(at / kBlockBytes, BlockCount(length))));
    used_ = NextPieceOffset(used_ + length);
    at += length;
  }
  return absl::OkStatus();
}

absl::Status PutPlanner::Flush() {
  used_ = 0;
  return EmitAs(v1::Request::PUT, batch_, emit_);
}

}  // namespace ckptd::client
