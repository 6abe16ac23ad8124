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
#include "common/digest.h"
#include "common/limits.h"
#include "common/slot_layout.h"
#include "common/status.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

class PutJob final : public SlotJob {
 public:
  PutJob(std::shared_ptr<Draft> draft, int32_t rank, v1::Request request, std::span<std::byte> slot,
         Pieces pieces)
      : draft_(std::move(draft)),
        rank_(rank),
        request_(std::move(request)),
        slot_(slot),
        pieces_(std::move(pieces)) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    std::vector<IoQueue::Request> requests;
    if (!request_.direct()) Check();
    if (!bad_.empty() || draft_ == nullptr) return requests;
    const std::span<std::byte> bytes =
        slot_.first(RoundUp(OffsetOf(pieces_.back()) + pieces_.back().size(), kDiskAlignment));
    if (!placed_) {
      ASSIGN_OR_RETURN(place_, draft_->Place(rank_, request_, bytes.size()));
    }
    if (!request_.direct()) ZeroGaps(bytes);
    if (!request_.direct() || placed_) {
      requests.push_back({.write = !request_.direct(),
                          .file = place_.file,
                          .offset = place_.offset,
                          .bytes = bytes});
    }
    return requests;
  }

  absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) override {
    placed_ = request_.direct() && !placed_;
    if (placed_) return GivePlaces(answer);
    for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
    if (request_.direct()) Check();
    if (!bad_.empty()) {
      answer.reply.mutable_bad_pieces()->Add(bad_.begin(), bad_.end());
      answer.reply.set_cause("the bytes that arrived do not match their digests");
    } else if (draft_ != nullptr) {
      draft_->Landed(request_, place_);
    }
    return absl::OkStatus();
  }

  bool unfinished() const override { return placed_; }

 private:
  uint64_t OffsetOf(std::span<std::byte> piece) const { return piece.data() - slot_.data(); }

  void Check() {
    absl::string_view expected = request_.digests();
    std::vector<Digest> digests;
    for (size_t index = 0; index < pieces_.size(); ++index) {
      digests.clear();
      HashBlocks(pieces_[index], digests);
      if (expected.substr(0, AsBytes(digests).size()) != AsBytes(digests)) bad_.push_back(index);
      expected.remove_prefix(AsBytes(digests).size());
    }
  }

  // No earlier bytes go to the disk.
  void ZeroGaps(std::span<std::byte> bytes) const {
    std::byte* end = bytes.data();
    for (const std::span<std::byte> piece : pieces_) {
      std::fill(end, piece.data(), std::byte{0});
      end = piece.data() + piece.size();
    }
    std::fill(end, bytes.data() + bytes.size(), std::byte{0});
  }

  // The pack is new, and this save's alone. Whatever the client writes there unannounced is no part
  // of any checkpoint.
  absl::Status GivePlaces(Answer& answer) const {
    for (const std::span<std::byte> piece : pieces_) {
      v1::Place& place = *answer.reply.add_places();
      place.set_pack(place_.pack);
      place.set_offset(place_.offset + OffsetOf(piece));
    }
    answer.reply.add_packs(place_.pack);
    answer.files = {place_.file};
    return absl::OkStatus();
  }

  const std::shared_ptr<Draft> draft_;
  const int32_t rank_;
  const v1::Request request_;
  const std::span<std::byte> slot_;
  const Pieces pieces_;
  std::vector<uint32_t> bad_;
  PackWriter::Place place_{};
  bool placed_ = false;  // The client has its places, and has yet to be answered again.
};

}  // namespace

absl::StatusOr<Pieces> LayOut(const v1::Request& request, std::span<std::byte> slot) {
  Pieces pieces;
  uint64_t at = 0;
  uint64_t blocks = 0;
  for (const v1::Piece& piece : request.pieces()) {
    if (piece.length() == 0 || piece.repeats() != 0 || piece.length() > slot.size() - at) {
      return absl::InvalidArgumentError("the pieces of a request do not fit their slot");
    }
    pieces.push_back(slot.subspan(at, piece.length()));
    at = NextPieceOffset(at + piece.length());
    blocks += BlockCount(piece.length());
  }
  if (request.kind() == v1::Request::PUT && request.digests().size() != blocks * sizeof(Digest)) {
    return absl::InvalidArgumentError("a put does not have one digest for each block");
  }
  return pieces;
}

std::unique_ptr<SlotJob> NewPutJob(std::shared_ptr<Draft> draft, int32_t rank, v1::Request request,
                                   std::span<std::byte> slot, Pieces pieces) {
  return std::make_unique<PutJob>(std::move(draft), rank, std::move(request), slot,
                                  std::move(pieces));
}

}  // namespace ckptd::server
