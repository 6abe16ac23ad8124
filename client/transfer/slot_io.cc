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
#include "common/digest.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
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
  }
  batch_.request.set_direct(through_files && why_staged_.empty());
}

absl::Status SlotIo::BorrowQueue() {
  if (queue_ == nullptr) {
    ASSIGN_OR_RETURN(queue_, memories_.Borrow(*batch_.memory));
  }
  return absl::OkStatus();
}

absl::Status SlotIo::RouteThroughSlot(const Span& span, uint64_t slot_offset) {
  RETURN_IF_ERROR(BorrowQueue());
  ASSIGN_OR_RETURN(const std::span<std::byte> slot,
                   shared_->SlotFor(*batch_.memory, batch_.request.slot()));
  staged_.push_back({span, &slot[slot_offset]});
  // The slot is the server's buffer, so this is staging only where gds would have done without one.
  if (batch_.request.direct()) why_staged_ = "parts of blocks have to be cut out by the server";
  if (!why_staged_.empty()) staged_bytes_ += span.length;
  return absl::OkStatus();
}

absl::Status SlotIo::Route(const Span& span, uint64_t slot_offset) {
  if (shared_ != nullptr) return RouteThroughSlot(span, slot_offset);
  if (distrusted_) {
    why_staged_ = kDistrusted;
  } else if (!span.region->pattern.dense()) {
    why_staged_ = "strided views have to be packed";
  } else if (const absl::StatusOr<std::vector<SlotSegment>> direct =
                 transport_.Reach(*batch_.memory, span.bytes(), slot_offset);
             direct.ok()) {
    segments_.insert(segments_.end(), direct->begin(), direct->end());
    any_in_place_ = true;
    return absl::OkStatus();
  } else {
    why_staged_ = std::string(direct.status().message());
  }

  if (!buffer_) {
    RETURN_IF_ERROR(BorrowQueue());
    ASSIGN_OR_RETURN(const std::span<std::byte> bytes, queue_->Buffer());
    ASSIGN_OR_RETURN(const std::vector<SlotSegment> whole,
                     transport_.Reach(memories_.host(), bytes, 0));
    buffer_ = whole[0];
  }
  // The buffer mirrors the slot.
  SlotSegment& segment = segments_.emplace_back(*buffer_);
  segment.bytes = segment.bytes.subspan(slot_offset, span.length);
  segment.slot_offset = slot_offset;
  staged_.push_back({span, segment.bytes.data()});
  staged_bytes_ += span.length;
  return absl::OkStatus();
}

absl::Status SlotIo::StartPut() {
  if (batch_.request.direct()) return absl::OkStatus();
  uint64_t at = 0;
  for (const Span& span : batch_.spans) {
    RETURN_IF_ERROR(Route(span, at));
    at = NextPieceOffset(at + span.length);
  }
  for (const Staged& piece : staged_) RETURN_IF_ERROR(queue_->CopyOut(piece.span, piece.buffer));
  return staged_.empty() ? absl::OkStatus() : queue_->Start();
}

absl::Status SlotIo::AwaitPut() { return staged_.empty() ? absl::OkStatus() : queue_->Wait(); }

absl::Status SlotIo::UseFiles(const v1::Reply& reply, std::vector<Fd> descriptors) {
  if (!batch_.request.direct()) return absl::InternalError("the server sent places unasked");
  const bool put = batch_.request.kind() == v1::Request::PUT;
  ASSIGN_OR_RETURN(why_staged_, transport_.files()->Move(*batch_.memory, put, batch_.spans, reply,
                                                         std::move(descriptors)));
  any_in_place_ = true;
  staged_bytes_ = why_staged_.empty() ? 0 : batch_.bytes;
  return absl::OkStatus();
}

absl::Status SlotIo::StartGet(const v1::Reply& reply) {
  const auto malformed = [] {
    return absl::InternalError("the server's reply does not fit the get");
  };
  if (reply.digests().size() != CountBlocks(batch_.spans) * sizeof(Digest)) return malformed();
  batch_.reply.set_digests(reply.digests());
  if (!reply.places().empty()) return absl::OkStatus();
  if (std::cmp_not_equal(reply.slot_offsets_size(), batch_.spans.size())) return malformed();
  auto offset = reply.slot_offsets().begin();
  for (const Span& span : batch_.spans) {
    if (*offset + span.length > kSlotBytes) return malformed();
    RETURN_IF_ERROR(Route(span, *offset++));
  }
  return absl::OkStatus();
}

absl::Status SlotIo::StartLanding() {
  RETURN_IF_ERROR(BorrowQueue());
  for (const Staged& piece : staged_) RETURN_IF_ERROR(queue_->CopyIn(piece.buffer, piece.span));
  return queue_->StartHashing(batch_.spans);
}

absl::StatusOr<std::optional<size_t>> SlotIo::AwaitLanding() {
  ASSIGN_OR_RETURN(const std::vector<Digest> landed, queue_->AwaitDigests());
  const absl::string_view bytes = AsBytes(landed);
  const uint64_t block =
      (std::ranges::mismatch(bytes, batch_.reply.digests()).in1 - bytes.begin()) / sizeof(Digest);
  uint64_t end = 0;
  for (size_t piece = 0; piece < batch_.spans.size(); ++piece) {
    end += BlockCount(batch_.spans[piece].length);
    if (block < end) return piece;
  }
  return std::nullopt;
}

}  // namespace ckptd::client
