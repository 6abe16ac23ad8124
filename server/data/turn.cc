#include "server/data/turn.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/link_messages.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

// How soon an idle turn notices that its session has ended, or that others wait.
constexpr absl::Duration kTick = absl::Milliseconds(100);

absl::Status Revoked() { return absl::AbortedError("the link's session has ended"); }

}  // namespace

Turn::~Turn() {
  link_.reset();
  while (running_ > 0) {
    Await(queue_.fd(), POLLIN, {kTick}).IgnoreError();
    running_ -= queue_.Reap().size();
  }
}

absl::Status Turn::Serve(const std::function<bool()>& others_wait) {
  if (grant_.expired()) return Revoked();
  RETURN_IF_ERROR(link_->Welcome(slots_, limits_.patience));
  const absl::Time start = SteadyNow();
  absl::Time leave_by = absl::InfiniteFuture();
  while (!grant_.expired()) {
    if (!yield_ && SteadyNow() - start >= limits_.turn && others_wait()) {
      yield_ = true;
      leave_by = SteadyNow() + limits_.patience.timeout;
    }
    if (running_ == 0 && SteadyNow() > leave_by) return Silence(limits_.patience);

    // Replies and requests take turns, so that the disks have work while slots are being sent.
    Reap();
    if (!finished_.empty()) {
      RETURN_IF_ERROR(Reply(finished_.front(), absl::OkStatus()));
      finished_.pop_front();
    }
    const absl::Duration wait = finished_.empty() ? kTick : absl::ZeroDuration();
    ASSIGN_OR_RETURN(const std::optional<std::string> message,
                     link_->Receive({wait, limits_.patience.cancel}, queue_.fd()));
    if (!message) continue;
    ASSIGN_OR_RETURN(v1::Request request, ParseLinkMessage<v1::Request>(*message));
    RETURN_IF_ERROR(Begin(std::move(request)));
  }
  return Revoked();
}

absl::Status Turn::Begin(v1::Request request) {
  const uint32_t index = request.slot();
  if (index >= kSlotsPerLane || work_[index].job != nullptr || request.pieces().empty() ||
      std::cmp_greater(request.pieces_size(), kMaxPiecesPerSlot)) {
    return absl::InvalidArgumentError("a request for a slot that is not free, or of a bad size");
  }
  const std::shared_ptr<const Grant> grant = grant_.lock();
  if (grant == nullptr) return Revoked();
  Slot& slot = work_[index];
  const std::span<std::byte> bytes = slots_.subspan(index * kSlotBytes, kSlotBytes);
  const v1::Request::Kind kind = request.kind();
  if (kind == v1::Request::PUT && grant->draft != nullptr) {
    ASSIGN_OR_RETURN(Pieces pieces, LayOutPut(request, bytes));
    RETURN_IF_ERROR(link_->Fill(pieces, limits_.patience));
    slot.job = NewPutJob(grant->draft, grant->rank, std::move(request), bytes, std::move(pieces));
  } else if ((kind == v1::Request::GET || kind == v1::Request::CHECK) && grant->reader != nullptr) {
    slot.job = NewGetJob(grant->reader, std::move(request), bytes);
  } else {
    return absl::InvalidArgumentError("a request that the link's ticket does not allow");
  }

  absl::StatusOr<std::vector<IoQueue::Request>> requests = slot.job->Start();
  if (!requests.ok() || requests->empty()) return Reply(index, requests.status());
  slot.outcomes.resize(requests->size());
  for (IoQueue::Request& io : *requests) {
    io.tag = slot.running++ * kSlotsPerLane + index;
    ++running_;
    queue_.Submit(std::move(io));
  }
  return absl::OkStatus();
}

void Turn::Reap() {
  std::vector<IoQueue::Completion> completions = queue_.Reap();
  running_ -= completions.size();
  for (IoQueue::Completion& done : completions) {
    const uint32_t index = done.tag % kSlotsPerLane;
    work_[index].outcomes[done.tag / kSlotsPerLane] = std::move(done.status);
    if (--work_[index].running == 0) finished_.push_back(index);
  }
}

absl::Status Turn::Reply(uint32_t index, const absl::Status& started) {
  const Slot slot = std::exchange(work_[index], {});
  v1::Reply reply;
  reply.set_slot(index);
  reply.set_yield(yield_);
  const absl::StatusOr<Pieces> pieces =
      started.ok() ? slot.job->Finish(slot.outcomes, reply) : started;
  if (!pieces.ok()) SetFailure(pieces.status(), *reply.mutable_failure());
  return link_->Send(reply, pieces.value_or(Pieces()), limits_.patience);
}

}  // namespace ckptd::server
