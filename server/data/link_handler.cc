#include "server/data/link_handler.h"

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
#include "common/net/link_messages.h"
#include "common/random_words.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

// How soon an idle turn notices that its session has ended, or that others wait.
constexpr absl::Duration kTick = absl::Milliseconds(100);

absl::Status Revoked() { return absl::AbortedError("the link's session has ended"); }

}  // namespace

LinkHandler::~LinkHandler() {
  link_.reset();
  events_.DiskRequests(-static_cast<int64_t>(running_));
  while (running_ > 0) {
    Await(queue_.fd(), POLLIN, {kTick}).IgnoreError();
    running_ -= queue_.Reap().size();
  }
}

absl::Status LinkHandler::Serve(const std::function<bool(absl::Duration)>& wanted,
                                const std::function<bool()>& others_wait) {
  if (grant_.expired()) return Revoked();
  ASSIGN_OR_RETURN(slots_, link_->Welcome(slots_, limits_));
  const absl::Time start = SteadyNow();
  absl::Time leave_by = absl::InfiniteFuture();
  bool owes_notice = link_->lingers();
  while (!grant_.expired()) {
    if (owes_notice && others_wait()) {
      owes_notice = false;
      Answer notice;
      notice.reply.set_others_wait(true);
      RETURN_IF_ERROR(link_->Send(notice, limits_));
    }
    if (!yield_ && wanted(SteadyNow() - start)) {
      yield_ = true;
      leave_by = SteadyNow() + limits_.timeout;
    }
    if (running_ == 0 && SteadyNow() > leave_by) return Silence(limits_);

    // Replies and requests take turns, so that the disks have work while slots are being sent.
    Reap();
    if (!finished_.empty()) {
      RETURN_IF_ERROR(Reply(finished_.front(), absl::OkStatus()));
      finished_.pop_front();
    }
    const absl::Duration tick = owes_notice ? kTick / 5 : kTick;
    const absl::Duration wait = finished_.empty() ? tick : absl::ZeroDuration();
    ASSIGN_OR_RETURN(const std::optional<std::string> message,
                     link_->Receive({wait, limits_.cancel}, queue_.fd()));
    if (!message) continue;
    ASSIGN_OR_RETURN(v1::Request request, ParseLinkMessage<v1::Request>(*message));
    RETURN_IF_ERROR(Begin(std::move(request)));
  }
  return Revoked();
}

absl::StatusOr<std::unique_ptr<SlotJob>> LinkHandler::JobFor(v1::Request request,
                                                             const Grant& grant) {
  const uint32_t index = request.slot();
  const v1::Request::Kind kind = request.kind();
  std::unique_ptr<SlotJob> unfinished = std::move(unfinished_[index]);
  if (kind == v1::Request::WRITTEN && unfinished != nullptr) return unfinished;
  if (request.pieces().empty() ||
      std::cmp_greater(request.pieces_size(),
                       request.direct() ? kMaxDirectPieces : kMaxPiecesPerSlot)) {
    return absl::InvalidArgumentError("a request with no pieces, or too many");
  }
  const auto refused = [] {
    return absl::InvalidArgumentError("a request that the link's ticket does not allow");
  };
  if (request.direct() && (!link_->local() || grant.probe() || kind == v1::Request::CHECK))
    return refused();

  const std::span<std::byte> bytes = slots_->bytes().subspan(index * kSlotBytes, kSlotBytes);
  if (grant.open_for_peer) {
    if (kind != v1::Request::FILE) return refused();
    return NewFileJob(grant.open_for_peer, std::move(request), bytes);
  }
  if (grant.reader != nullptr) {
    if (kind != v1::Request::GET && kind != v1::Request::CHECK) return refused();
    return NewGetJob(grant.reader, std::move(request), bytes);
  }
  ASSIGN_OR_RETURN(SlotDigests pieces, LayOut(request, bytes));
  if (kind == v1::Request::PUT) {
    Put put{grant.put_target, grant.rank, std::move(request), bytes, std::move(pieces)};
    if (put.request.direct()) return NewDirectPutJob(std::move(put));
    RETURN_IF_ERROR(link_->Fill(put.digests, limits_));
    return NewPutJob(std::move(put));
  }
  if (kind != v1::Request::GET || !grant.probe()) return refused();
  if (!std::exchange(has_noise_[index], true)) FillWithNoise(bytes, index);
  return NewEchoJob(bytes, pieces.pieces());
}

LinkHandler::Tally LinkHandler::TallyFor(const v1::Request& request, const Grant& grant) const {
  using enum Events::Operation;
  Tally tally{request.direct() ? kGds : link_->transport(), kRestore, 0, SteadyNow()};
  if (request.kind() == v1::Request::PUT) tally.operation = kSave;
  if (request.kind() == v1::Request::CHECK) tally.operation = kVerify;
  if (grant.open_for_peer) tally.operation = kPeer;
  if (grant.probe()) tally.operation = kProbe;
  for (const v1::Piece& piece : request.pieces()) tally.bytes += LinkBytes(piece);
  return tally;
}

absl::Status LinkHandler::Begin(v1::Request request) {
  const uint32_t index = request.slot();
  if (index >= kSlotsPerLane || work_[index].job != nullptr) {
    return absl::InvalidArgumentError("a request for a slot that is not free");
  }
  const std::shared_ptr<const Grant> grant = grant_.lock();
  if (grant == nullptr) return Revoked();
  Slot& slot = work_[index];
  if (request.kind() != v1::Request::WRITTEN) tallies_[index] = TallyFor(request, *grant);
  ASSIGN_OR_RETURN(slot.job, JobFor(std::move(request), *grant));
  absl::StatusOr<std::vector<IoQueue::Request>> requests = slot.job->Start();
  if (!requests.ok() || requests->empty()) return Reply(index, requests.status());
  slot.outcomes.resize(requests->size());
  events_.DiskRequests(std::ssize(*requests));
  for (IoQueue::Request& io : *requests) {
    io.tag = slot.running++ * kSlotsPerLane + index;
    ++running_;
    queue_.Submit(std::move(io));
  }
  return absl::OkStatus();
}

void LinkHandler::Reap() {
  std::vector<IoQueue::Completion> completions = queue_.Reap();
  running_ -= completions.size();
  if (!completions.empty()) events_.DiskRequests(-std::ssize(completions));
  for (IoQueue::Completion& done : completions) {
    const uint32_t index = done.tag % kSlotsPerLane;
    work_[index].outcomes[done.tag / kSlotsPerLane] = std::move(done.status);
    if (--work_[index].running == 0) finished_.push_back(index);
  }
}

absl::Status LinkHandler::Reply(uint32_t index, const absl::Status& started) {
  Slot slot = std::exchange(work_[index], {});
  Answer answer;
  const absl::Status status = started.ok() ? slot.job->Finish(slot.outcomes, answer) : started;
  if (!status.ok()) SetFailure(status, *(answer = {}).reply.mutable_failure());
  if (status.ok() && slot.job->unfinished()) unfinished_[index] = std::move(slot.job);
  answer.reply.set_slot(index);
  answer.reply.set_yield(yield_);
  absl::Status sent = link_->Send(answer, limits_);
  const Tally& tally = tallies_[index];
  if (!status.ok() || !sent.ok()) {
    events_.Failed(Events::Stage::kSlot, status.ok() ? sent.code() : status.code());
  } else if (!answer.reply.bad_pieces().empty()) {
    // A put's bytes are wrong when its memory has changed.
    events_.Failed(Events::Stage::kSlot, tally.operation == Events::Operation::kSave ||
                                                 tally.operation == Events::Operation::kProbe
                                             ? Code::kAborted
                                             : Code::kDataLoss);
  } else if (unfinished_[index] == nullptr) {
    events_.SlotServed(tally.transport, tally.operation, tally.bytes, SteadyNow() - tally.start);
  }
  return sent;
}

}  // namespace ckptd::server
