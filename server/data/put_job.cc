#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

// The part of the slot that the pack gets.
std::span<std::byte> Stored(const Put& put) {
  const std::byte* end = std::to_address(put.digests.pieces().back().end());
  return put.slot.first(RoundUp(end - put.slot.data(), kDiskAlignment));
}

// Names the pieces that are wrong in the reply, and returns whether all are right.
bool Check(Put& put, v1::Reply& reply) {
  absl::string_view expected = put.request.digests();
  for (size_t piece = 0; piece < put.digests.pieces().size(); ++piece) {
    const std::span<const Digest> found = put.digests.Of(piece);
    if (!DigestsMatch(found, expected.substr(0, found.size_bytes()))) reply.add_bad_pieces(piece);
    expected.remove_prefix(found.size_bytes());
  }
  if (reply.bad_pieces().empty()) return true;
  reply.set_cause("the bytes that arrived do not match their digests");
  return false;
}

class PutJob final : public SlotJob {
 public:
  explicit PutJob(Put put) : put_(std::move(put)) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    if (!Check(put_, reply_) || put_.put_target == nullptr) return std::vector<IoQueue::Request>();
    const std::span<std::byte> bytes = Stored(put_);
    ASSIGN_OR_RETURN(location_, put_.put_target->FindRoom(put_.rank, put_.request, bytes.size()));
    ZeroGaps(bytes);
    return std::vector<IoQueue::Request>{
        {.write = true, .file = location_.file, .offset = location_.offset, .bytes = bytes}};
  }

  absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) override {
    answer.reply = std::move(reply_);
    if (outcomes.empty()) return absl::OkStatus();
    if (!outcomes[0].ok()) return put_.put_target->WriteFailed(location_, outcomes[0]);
    put_.put_target->Landed(put_.rank, put_.request, location_, answer.reply);
    return absl::OkStatus();
  }

 private:
  // No earlier bytes go to the disk.
  void ZeroGaps(std::span<std::byte> bytes) const {
    std::byte* end = bytes.data();
    for (const std::span<std::byte> piece : put_.digests.pieces()) {
      std::fill(end, piece.data(), std::byte{0});
      end = piece.data() + piece.size();
    }
    std::fill(end, bytes.data() + bytes.size(), std::byte{0});
  }

  Put put_;
  v1::Reply reply_;
  PackLocation location_{};
};

class DirectPutJob final : public SlotJob {
 public:
  explicit DirectPutJob(Put put) : put_(std::move(put)) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    const std::span<std::byte> bytes = Stored(put_);
    if (std::exchange(awaits_client_, false)) {
      return std::vector<IoQueue::Request>{
          {.write = false, .file = location_.file, .offset = location_.offset, .bytes = bytes}};
    }
    ASSIGN_OR_RETURN(location_, put_.put_target->FindRoom(put_.rank, put_.request, bytes.size()));
    awaits_client_ = true;
    return std::vector<IoQueue::Request>();
  }

  absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) override {
    if (awaits_client_) return GivePlaces(answer);
    if (!outcomes[0].ok()) return put_.put_target->WriteFailed(location_, outcomes[0]);
    if (Check(put_, answer.reply))
      put_.put_target->Landed(put_.rank, put_.request, location_, answer.reply);
    return absl::OkStatus();
  }

  bool unfinished() const override { return awaits_client_; }

 private:
  // The pack is new, and this save's alone. Whatever the client writes there unannounced is no part
  // of any checkpoint.
  absl::Status GivePlaces(Answer& answer) const {
    for (const std::span<std::byte> piece : put_.digests.pieces()) {
      v1::FileLocation& location = *answer.reply.add_places();
      location.set_pack(location_.pack);
      location.set_offset(location_.offset + (piece.data() - put_.slot.data()));
    }
    answer.reply.add_packs(location_.pack);
    answer.files = {location_.file};
    return absl::OkStatus();
  }

  Put put_;
  PackLocation location_{};
  bool awaits_client_ = false;
};

}  // namespace

absl::StatusOr<SlotDigests> LayOut(const v1::Request& request, std::span<std::byte> slot) {
  SlotDigests pieces;
  uint64_t at = 0;
  uint64_t blocks = 0;
  for (const v1::Piece& piece : request.pieces()) {
    const std::span<const uint32_t> sizes = BlockSizesOf(piece);
    const uint64_t bytes = LinkBytes(piece);
    blocks += BlockCount(piece.length());
    if (piece.length() == 0 || piece.repeats() != 0 || bytes > slot.size() - at ||
        blocks > kMaxBlocksPerSlot || !(sizes.empty() || AreStoredSizes(sizes, piece.length()))) {
      return absl::InvalidArgumentError("the pieces of a request do not fit their slot");
    }
    pieces.Add(slot.subspan(at, bytes), sizes, piece.length());
    at = NextPieceOffset(at + bytes);
  }
  if (request.kind() == v1::Request::PUT && request.digests().size() != blocks * sizeof(Digest)) {
    return absl::InvalidArgumentError("a put does not have one digest for each block");
  }
  return pieces;
}

std::unique_ptr<SlotJob> NewPutJob(Put put) { return std::make_unique<PutJob>(std::move(put)); }

std::unique_ptr<SlotJob> NewDirectPutJob(Put put) {
  return std::make_unique<DirectPutJob>(std::move(put));
}

}  // namespace ckptd::server
