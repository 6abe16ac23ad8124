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
    absl::string_view expected = request_.digests();
    std::byte* end = slot_.data();
    std::vector<Digest> digests;
    for (size_t index = 0; index < pieces_.size(); ++index) {
      digests.clear();
      HashBlocks(pieces_[index], digests);
      if (expected.substr(0, AsBytes(digests).size()) != AsBytes(digests)) bad_.push_back(index);
      expected.remove_prefix(AsBytes(digests).size());
      std::fill(end, pieces_[index].data(), std::byte{0});  // No earlier bytes go to the disk.
      end = pieces_[index].data() + pieces_[index].size();
    }
    if (!bad_.empty()) return std::vector<IoQueue::Request>();

    const std::span<std::byte> bytes = slot_.first(RoundUp(end - slot_.data(), kDiskAlignment));
    std::fill(end, bytes.data() + bytes.size(), std::byte{0});
    ASSIGN_OR_RETURN(place_, draft_->Place(rank_, request_, bytes.size()));
    return std::vector<IoQueue::Request>{
        {.write = true, .file = place_.file, .offset = place_.offset, .bytes = bytes}};
  }

  absl::StatusOr<Pieces> Finish(const std::vector<absl::Status>& outcomes,
                                v1::Reply& reply) override {
    if (bad_.empty()) {
      RETURN_IF_ERROR(outcomes[0]);
      draft_->Landed(request_, place_);
    } else {
      reply.mutable_bad_pieces()->Add(bad_.begin(), bad_.end());
      reply.set_cause("the bytes that arrived do not match their digests");
    }
    return Pieces();
  }

 private:
  const std::shared_ptr<Draft> draft_;
  const int32_t rank_;
  const v1::Request request_;
  const std::span<std::byte> slot_;
  const Pieces pieces_;
  std::vector<uint32_t> bad_;
  PackWriter::Place place_{};
};

}  // namespace

absl::StatusOr<Pieces> LayOutPut(const v1::Request& request, std::span<std::byte> slot) {
  Pieces pieces;
  uint64_t at = 0;
  uint64_t blocks = 0;
  for (const v1::Piece& piece : request.pieces()) {
    if (piece.length() == 0 || piece.repeats() != 0 || piece.length() > slot.size() - at) {
      return absl::InvalidArgumentError("the pieces of a put do not fit their slot");
    }
    pieces.push_back(slot.subspan(at, piece.length()));
    at = NextPieceOffset(at + piece.length());
    blocks += BlockCount(piece.length());
  }
  if (request.digests().size() != blocks * sizeof(Digest)) {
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
