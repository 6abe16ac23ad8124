#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/digest.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

class EchoJob final : public SlotJob {
 public:
  EchoJob(std::span<std::byte> slot, Pieces pieces) : slot_(slot), pieces_(std::move(pieces)) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    return std::vector<IoQueue::Request>();
  }

  absl::Status Finish(const std::vector<absl::Status>& /*outcomes*/, Answer& answer) override {
    std::vector<Digest> digests;
    for (const std::span<std::byte> piece : pieces_) {
      HashBlocks(piece, digests);
      answer.reply.add_slot_offsets(piece.data() - slot_.data());
    }
    answer.reply.set_digests(std::string(AsBytes(digests)));
    answer.pieces = pieces_;
    return absl::OkStatus();
  }

 private:
  const std::span<std::byte> slot_;
  const Pieces pieces_;
};

}  // namespace

std::unique_ptr<SlotJob> NewEchoJob(std::span<std::byte> slot, Pieces pieces) {
  return std::make_unique<EchoJob>(slot, std::move(pieces));
}

}  // namespace ckptd::server
