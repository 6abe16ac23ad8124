#include "client/transfer/slot_io.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr char kDistrusted[] =
    "a direct transfer failed where a staged one worked (check PCIe ACS and the IOMMU)";

}  // namespace

SlotIo::SlotIo(Batch batch, bool distrusted, Transport& transport,
               std::shared_ptr<SharedSlots> shared, MemoryMap& memories)
    : batch_(std::move(batch)),
      distrusted_(distrusted || batch_.must_stage),
      transport_(transport),
      shared_(std::move(shared)),
      memories_(memories) {
  const bool through_files = transport.files() != nullptr &&
                             batch_.request.kind() != v1::Request::CHECK &&
                             !batch_.memory->on_host();
  if (through_files) {
    why_staged_ =
        distrusted_ ? kDistrusted : std::string(transport.files()->Admits(batch_.spans).message());
    if (why_staged_.empty() && batch_.needs_codec())
      why_staged_ = std::string(TakeOwnBuffer().message());
  }
  batch_.request.set_direct(through_files && why_staged_.empty());
}

absl::Status SlotIo::BorrowQueue() {
  if (queue_ == nullptr) {
    ASSIGN_OR_RETURN(queue_, memories_.Borrow(*batch_.memory));
  }
  return absl::OkStatus();
}

absl::Status SlotIo::TakeOwnBuffer() {
  RETURN_IF_ERROR(BorrowQueue());
  ASSIGN_OR_RETURN(const std::span<std::byte> bytes, queue_->OwnBuffer());
  encoded_ = {bytes.data(), {.run = bytes.size()}};
  return absl::OkStatus();
}

absl::Status SlotIo::ReachOwnBuffer() {
  if (distrusted_) return absl::UnavailableError(kDistrusted);
  RETURN_IF_ERROR(transport_.CheckReaches(*batch_.memory));
  RETURN_IF_ERROR(TakeOwnBuffer());
  ASSIGN_OR_RETURN(const std::vector<SlotSegment> whole,
                   transport_.Reach(*batch_.memory, Span::Whole(encoded_).bytes(), 0));
  buffer_ = whole[0];
  any_in_place_ = !batch_.memory->on_host();
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> SlotIo::Stage(uint64_t bytes) {
  RETURN_IF_ERROR(BorrowQueue());
  if (shared_ != nullptr) {
    ASSIGN_OR_RETURN(const std::span<std::byte> slot,
                     shared_->SlotFor(*batch_.memory, batch_.request.slot()));
    // The slot is the server's buffer, so this is staging only where gds would have done without
    // one.
    if (batch_.request.direct()) why_staged_ = "parts of blocks have to be cut out by the server";
    if (!why_staged_.empty()) staged_bytes_ += bytes;
    return slot.data();
  }
  if (!buffer_) {
    ASSIGN_OR_RETURN(const std::span<std::byte> buffer, queue_->Buffer());
    ASSIGN_OR_RETURN(const std::vector<SlotSegment> whole,
                     transport_.Reach(memories_.host(), buffer, 0));
    buffer_ = whole[0];
  }
  staged_bytes_ += bytes;
  return buffer_->bytes.data();
}

void SlotIo::AddSegment(uint64_t slot_offset, uint64_t length) {
  if (shared_ != nullptr) return;
  SlotSegment& segment = segments_.emplace_back(*buffer_);
  segment.bytes = segment.bytes.subspan(slot_offset, length);
  segment.slot_offset = slot_offset;
}

absl::Status SlotIo::Route(size_t piece) {
  const Span& span = batch_.spans[piece];
  if (shared_ != nullptr) {
    // No reason is needed.
  } else if (distrusted_) {
    why_staged_ = kDistrusted;
  } else if (!span.region->pattern.dense()) {
    why_staged_ = "strided views have to be packed";
  } else if (const absl::StatusOr<std::vector<SlotSegment>> direct =
                 transport_.Reach(*batch_.memory, span.bytes(), offsets_[piece]);
             direct.ok()) {
    segments_.insert(segments_.end(), direct->begin(), direct->end());
    any_in_place_ = true;
    return absl::OkStatus();
  } else {
    why_staged_ = std::string(direct.status().message());
  }
  ASSIGN_OR_RETURN(std::byte* const buffer, Stage(PieceBytes(PieceAt(piece))));
  AddSegment(offsets_[piece], span.length);
  staged_.push_back({span, buffer + offsets_[piece]});
  return absl::OkStatus();
}

absl::Status SlotIo::RouteAll() {
  if (!batch_.needs_codec()) {
    for (size_t piece = 0; piece < batch_.spans.size(); ++piece) RETURN_IF_ERROR(Route(piece));
    return absl::OkStatus();
  }
  if (shared_ == nullptr) why_staged_ = std::string(ReachOwnBuffer().message());
  if (!buffer_) {
    ASSIGN_OR_RETURN(encoded_.base, Stage(batch_.bytes));
  }
  for (size_t piece = 0; piece < batch_.spans.size(); ++piece)
    AddSegment(offsets_[piece], LinkBytes(PieceAt(piece)));
  return absl::OkStatus();
}

absl::Status SlotIo::StartPut() {
  offsets_ = OffsetsInPut(batch_.request);
  if (!batch_.request.direct()) RETURN_IF_ERROR(RouteAll());
  if (batch_.needs_codec()) return queue_->Encode(PlaceBlocks(batch_, offsets_), encoded_.base);
  for (const Staged& piece : staged_) RETURN_IF_ERROR(queue_->CopyOut(piece.span, piece.buffer));
  return staged_.empty() ? absl::OkStatus() : queue_->Start();
}

absl::Status SlotIo::AwaitPut() { return queue_ == nullptr ? absl::OkStatus() : queue_->Wait(); }

absl::Status SlotIo::UseFiles(const v1::Reply& reply, std::vector<Fd> descriptors) {
  if (!batch_.request.direct()) return absl::InternalError("the server sent places unasked");
  const bool put = batch_.request.kind() == v1::Request::PUT;
  std::vector<Span> spans = batch_.spans;
  if (batch_.needs_codec()) {
    offsets_ = OffsetsInPut(batch_.request);
    for (size_t piece = 0; piece < spans.size(); ++piece)
      spans[piece] = {&encoded_, offsets_[piece], LinkBytes(PieceAt(piece))};
  }
  ASSIGN_OR_RETURN(why_staged_, transport_.files()->Move(*batch_.memory, put, spans, reply,
                                                         std::move(descriptors)));
  any_in_place_ = true;
  staged_bytes_ = why_staged_.empty() ? 0 : batch_.bytes;
  return absl::OkStatus();
}

absl::Status SlotIo::StartGet(const v1::Reply& reply) {
  const auto malformed = [] {
    return absl::InternalError("the server's reply does not fit the get");
  };
  uint64_t blocks = 0;
  for (const v1::Piece& piece : batch_.request.pieces()) blocks += BlockCount(PieceBytes(piece));
  if (reply.digests().size() != blocks * sizeof(Digest)) return malformed();
  batch_.reply.set_digests(reply.digests());
  if (!reply.places().empty()) return absl::OkStatus();
  offsets_.assign(reply.slot_offsets().begin(), reply.slot_offsets().end());
  if (offsets_.size() != batch_.spans.size()) return malformed();
  const uint64_t alignment = batch_.needs_codec() ? kBlockHeaderBytes : 1;
  for (size_t piece = 0; piece < offsets_.size(); ++piece) {
    if (offsets_[piece] + LinkBytes(PieceAt(piece)) > kSlotBytes ||
        offsets_[piece] % alignment != 0)
      return malformed();
  }
  return RouteAll();
}

absl::Status SlotIo::StartLanding() {
  RETURN_IF_ERROR(BorrowQueue());
  if (batch_.needs_codec())
    RETURN_IF_ERROR(queue_->Decode(encoded_.base, PlaceBlocks(batch_, offsets_)));
  for (const Staged& piece : staged_) RETURN_IF_ERROR(queue_->CopyIn(piece.buffer, piece.span));
  return batch_.as_stored ? absl::OkStatus() : queue_->StartHashing(batch_.spans);
}

absl::StatusOr<std::vector<Digest>> SlotIo::AwaitDigests() {
  if (!batch_.as_stored) return queue_->AwaitDigests();
  RETURN_IF_ERROR(queue_->Wait());
  std::vector<Digest> digests;
  for (size_t piece = 0; piece < batch_.spans.size(); ++piece) {
    HashStoredBlocks(batch_.spans[piece].bytes(), BlockSizesOf(PieceAt(piece)),
                     PieceAt(piece).length(), digests);
  }
  return digests;
}

absl::StatusOr<std::optional<size_t>> SlotIo::AwaitLanding() {
  ASSIGN_OR_RETURN(const std::vector<Digest> landed, AwaitDigests());
  const absl::string_view expected = batch_.reply.digests();
  if (DigestsMatch(landed, expected)) return std::nullopt;
  uint64_t block = 0;
  while (block < landed.size() &&
         DigestsMatch({&landed[block], 1}, expected.substr(block * sizeof(Digest), sizeof(Digest))))
    ++block;
  size_t piece = 0;
  for (uint64_t end = 0; piece + 1 < batch_.spans.size(); ++piece) {
    end += BlockCount(PieceBytes(PieceAt(piece)));
    if (block < end) break;
  }
  return piece;
}

}  // namespace ckptd::client
