#include "client/core/save.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

absl::Status Pending() { return absl::DeadlineExceededError("the save is still going on"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Save>> Save::Start(std::shared_ptr<Context> context,
                                                  uint64_t sequence, const State& state,
                                                  SaveOptions options) {
  std::unique_ptr<Save> save(new Save(std::move(context), std::move(options.progress)));
  absl::StatusOr<std::shared_ptr<Upload>> upload = Upload::Prepare(*save->context_, state);
  absl::Status status = upload.ok() ? (*upload)->StartHashing(options.stream) : upload.status();
  // A rank with a bad state still begins, to tell the others rather than keep them waiting.
  if (!status.ok() && save->context_->options.world_size == 1) return status;
  status.Update(save->Begin(sequence, options));
  if (status.ok()) status = save->Launch(*upload, options);
  if (status.ok()) return save;
  if (save->session_ != nullptr) save->session_->End(status.message());
  return status;
}

absl::StatusOr<std::unique_ptr<Save>> Save::Open(std::shared_ptr<Context> context,
                                                 const SaveOptions& options) {
  std::unique_ptr<Save> save(new Save(std::move(context), options.progress));
  RETURN_IF_ERROR(save->Begin(0, options));
  save->session_->SetWaiting(true);
  return save;
}

absl::Status Save::CheckOpen() {
  RETURN_IF_ERROR(session_->Renew());
  return KeepGoing(0, 0) ? session_->contact() : absl::CancelledError("cancelled");
}

absl::Status Save::Send(const State& state, const SaveOptions& options) {
  session_->SetWaiting(false);
  ASSIGN_OR_RETURN(const std::shared_ptr<Upload> upload, Upload::Prepare(*context_, state));
  RETURN_IF_ERROR(upload->StartHashing(options.stream));
  return Launch(upload, options);
}

absl::Status Save::Launch(const std::shared_ptr<Upload>& upload, const SaveOptions& options) {
  CaptureOptions capture = options.capture;
  // Before the first update, nothing shows how much memory training needs.
  if (step() == 0 && !capture.gpu_budget) capture.gpu_budget = 0;
  const bool direct = MayUseRdma(session_->endpoints(), context_->options.transport);
  RETURN_IF_ERROR(upload->StartCopying(capture, direct, options.stream));
  free_to_seal_ = !options.hold;
  // The upload is the thread's, which must not let go of the caller's memory under this one.
  thread_ = std::jthread(&Save::Run, this, upload);
  upload->AwaitHostDigests();
  return absl::OkStatus();
}

void Save::Decline(std::shared_ptr<Context> context, int64_t step, uint64_t sequence,
                   absl::string_view reason) {
  Save save(std::move(context), {});
  if (save.Begin(sequence, {.step = step}).ok()) save.session_->End(reason);
}

absl::Status Save::Begin(uint64_t sequence, const SaveOptions& options) {
  const RunOptions& run = context_->options;
  v1::BeginSaveRequest request;
  request.set_run(context_->url.run);
  if (options.step) request.set_step(*options.step);
  request.set_attempt(run.attempt.Bytes());
  request.set_sequence(sequence);
  request.set_rank(run.rank);
  request.set_world_size(run.world_size);
  request.set_overwrite(options.overwrite);
  request.set_full(!run.incremental);
  request.set_keep_last(run.keep_last);
  request.set_reserve_bytes(options.reserve);
  request.set_timeout_ms(absl::ToInt64Milliseconds(run.timeout));
  v1::BeginSaveReply reply;
  RETURN_IF_ERROR(context_->control.Call(request, reply));
  session_ = std::make_unique<Session>(context_->control, reply.lease());
  report_.step = reply.step();
  report_.id = reply.checkpoint();
  return absl::OkStatus();
}

bool Save::KeepGoing(uint64_t done, uint64_t total) {
  if (progress_ && !progress_(done, total)) Cancel();
  return !cancelled_;
}

void Save::Run(std::shared_ptr<Upload> upload) {
  const auto progress = [this](uint64_t done, uint64_t total) { return KeepGoing(done, total); };
  const auto captured = [this] {
    report_.duration_to_capture = SteadyNow() - start_;
    const absl::MutexLock lock(&mutex_);
    captured_ = true;
  };
  absl::Status status = upload->Send(*session_, progress, captured, report_);
  upload.reset();
  if (status.ok()) status = AwaitCommit();
  if (status.ok()) status = Seal();
  report_.duration = SteadyNow() - start_;
  session_->End(status.message());
  session_.reset();
  const absl::MutexLock lock(&mutex_);
  outcome_ = Annotate(status, absl::StrCat("saving step ", report_.step));
  seen_ = absl::IsCancelled(status);
  ended_ = true;
}

void Save::Commit() {
  const absl::MutexLock lock(&mutex_);
  free_to_seal_ = true;
}

bool Save::held() {
  const absl::MutexLock lock(&mutex_);
  return !free_to_seal_;
}

absl::Status Save::AwaitCommit() {
  const absl::MutexLock lock(&mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&free_to_seal_), kTickInterval) && !cancelled_) {
    RETURN_IF_ERROR(session_->Check());
  }
  return absl::OkStatus();
}

absl::Status Save::Seal() {
  if (cancelled_) return absl::CancelledError("cancelled");
  v1::SealRequest request;
  request.set_session(session_->id());
  request.set_run(context_->url.run);
  request.set_checkpoint(report_.id);
  // Only the seal's answer tells the outcome, so a cancellation asks and then waits a little.
  absl::Time give_up = absl::InfiniteFuture();
  const Tick tick = [&] {
    if (!KeepGoing(report_.bytes, report_.bytes)) {
      give_up = std::min(give_up, SteadyNow() + Session::kCourtesy);
      session_->End("cancelled");
    }
    return SteadyNow() > give_up ? absl::CancelledError("cancelled") : session_->contact();
  };
  while (true) {
    v1::Empty reply;
    const Control::Answer answer =
        context_->control.Try(request, reply, absl::InfiniteDuration(), tick);
    if (answer.from_server) {
      return cancelled_ && absl::IsAborted(answer.status) ? absl::CancelledError("cancelled")
                                                          : answer.status;
    }
    if (!tick().ok() || cancelled_) {
      return Error(Code::kUnknown,
                   "it may have been committed; look it up when the server is back: ",
                   answer.status.message());
    }
    absl::SleepFor(kTickInterval);
  }
}

bool Save::Reaches(bool to_the_end, absl::Duration limit) {
  const auto there = [&] { return ended_ || (captured_ && !to_the_end); };
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&there), limit);
}

absl::Status Save::AwaitCaptured(absl::Duration limit) {
  if (!Reaches(false, limit)) return Pending();
  const absl::MutexLock lock(&mutex_);
  if (captured_) return absl::OkStatus();
  seen_ = true;
  return outcome_;
}

absl::StatusOr<Report> Save::AwaitDurable(absl::Duration limit) {
  if (!Reaches(true, limit)) return Pending();
  const absl::MutexLock lock(&mutex_);
  seen_ = true;
  RETURN_IF_ERROR(outcome_);
  return report_;
}

absl::Status Save::AwaitUnseenFailure() {
  const absl::MutexLock lock(&mutex_, absl::Condition(&ended_));
  return seen_ ? absl::OkStatus() : outcome_;
}

absl::Status Save::TakeUnseenFailure() {
  const absl::MutexLock lock(&mutex_, absl::Condition(&ended_));
  return std::exchange(seen_, true) ? absl::OkStatus() : outcome_;
}

}  // namespace ckptd::client
