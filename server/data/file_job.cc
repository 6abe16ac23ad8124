#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

class FileJob final : public SlotJob {
 public:
  FileJob(OpenForPeer open, v1::Request request, std::span<std::byte> slot)
      : open_(std::move(open)), request_(std::move(request)), slot_(slot) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    const v1::Piece& piece = request_.pieces(0);
    if (request_.pieces_size() != 1 || piece.length() > slot_.size())
      return absl::InvalidArgumentError("a read of a file does not fit its slot");
    slot_ = slot_.first(piece.length());
    ASSIGN_OR_RETURN(PeerFile opened, open_(request_.file()));
    if (opened.direct) {
      return std::vector<IoQueue::Request>{{.write = false,
                                            .file = (kept_ = std::move(opened)).file,
                                            .offset = piece.offset(),
                                            .bytes = slot_}};
    }
    RETURN_IF_ERROR(opened.file->Read(piece.offset(), slot_));
    return std::vector<IoQueue::Request>();
  }

  absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) override {
    if (!outcomes.empty()) RETURN_IF_ERROR(outcomes[0]);
    answer.reply.add_slot_offsets(0);
    answer.pieces = {slot_};
    return absl::OkStatus();
  }

 private:
  const OpenForPeer open_;
  const v1::Request request_;
  std::span<std::byte> slot_;
  PeerFile kept_;
};

}  // namespace

std::unique_ptr<SlotJob> NewFileJob(OpenForPeer open, v1::Request request,
                                    std::span<std::byte> slot) {
  return std::make_unique<FileJob>(std::move(open), std::move(request), slot);
}

}  // namespace ckptd::server
