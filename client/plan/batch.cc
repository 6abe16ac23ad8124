#include "client/plan/batch.h"

#include <utility>

#include "common/limits.h"

namespace ckptd::client {

bool HasRoomFor(const Batch& batch, const Memory* memory) {
  return batch.spans.empty() || (batch.memory == memory && batch.spans.size() < kMaxPiecesPerSlot);
}

void Append(Batch& batch, v1::Piece piece, const v1::Shard& shard, Memory* memory, Span span) {
  *batch.request.add_pieces() = std::move(piece);
  batch.memory = memory;
  batch.spans.push_back(span);
  batch.shards.push_back(&shard);
  batch.bytes += span.length;
}

absl::Status EmitAs(v1::Request::Kind kind, Batch& batch, const Emit& emit) {
  if (batch.spans.empty()) return absl::OkStatus();
  batch.request.set_kind(kind);
  return emit(std::exchange(batch, {}));
}

}  // namespace ckptd::client
