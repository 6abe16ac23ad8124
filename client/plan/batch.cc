#include "client/plan/batch.h"

#include <algorithm>
#include <utility>

#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"

namespace ckptd::client {

std::vector<uint64_t> OffsetsInPut(const v1::Request& request) {
  std::vector<uint64_t> offsets = {0};
  offsets.reserve(request.pieces_size() + 1);
  for (const v1::Piece& piece : request.pieces())
    offsets.push_back(NextPieceOffset(offsets.back() + LinkBytes(piece)));
  return offsets;
}

std::vector<PlacedBlock> PlaceBlocks(const Batch& batch, std::span<const uint64_t> offsets) {
  std::vector<PlacedBlock> blocks;
  for (size_t index = 0; index < batch.spans.size(); ++index) {
    std::span<std::byte> left = batch.spans[index].bytes();
    auto offset = static_cast<uint32_t>(offsets[index]);
    for (const uint32_t size : batch.request.pieces(static_cast<int>(index)).block_sizes()) {
      const auto length = static_cast<uint32_t>(std::min(left.size(), kBlockBytes));
      const BlockForm form = batch.forms.empty() ? BlockForm{size} : batch.forms[blocks.size()];
      blocks.push_back({left.data(), length, offset, form});
      left = left.subspan(length);
      offset += size;
    }
  }
  return blocks;
}

absl::Status ChangedBeforeCapture(const v1::Shard& shard) {
  return Error(Code::kAborted, NameOf(shard),
               " changed before it was captured; wait for that before writing to the state");
}

absl::Status WrongWhereItLanded(const v1::Shard& shard) {
  return Error(Code::kDataLoss, NameOf(shard),
               " does not match its digests where it landed; does something else write to its "
               "memory, or does it overlap another view?");
}

bool HasRoomFor(const Batch& batch, const Memory* memory) {
  return batch.spans.empty() || (batch.memory == memory && batch.spans.size() < kMaxPiecesPerSlot);
}

void Append(Batch& batch, v1::Piece piece, const v1::Shard& shard, Memory* memory, Span span) {
  batch.bytes += PieceBytes(piece);
  batch.link_bytes += LinkBytes(piece);
  *batch.request.add_pieces() = std::move(piece);
  batch.memory = memory;
  batch.spans.push_back(span);
  batch.shards.push_back(&shard);
}

absl::Status EmitAs(v1::Request::Kind kind, Batch& batch, const Emit& emit) {
  if (batch.spans.empty()) return absl::OkStatus();
  batch.request.set_kind(kind);
  return emit(std::exchange(batch, {}));
}

}  // namespace ckptd::client
