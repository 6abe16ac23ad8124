#include "client/run/save.h"

#include <sys/utsname.h>
#include <unistd.h>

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
#include "client/transport/routes.h"
#include "common/backoff.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

absl::Status Pending() { return absl::DeadlineExceededError("the save is still going on"); }

std::string ThisProcess() {
  utsname names{};
  uname(&names);
  return absl::StrCat(Printable(names.nodename), ", process ", getpid());
}

absl::Status AddMetrics(const SaveOptions& options, v1::BeginSaveRequest& request) {
  std::vector<std::string> names;
  names.reserve(options.metrics.size());
  for (const auto& [name, value] : options.metrics) names.push_back(name);
  RETURN_IF_ERROR(CheckMetricNames(names));
  for (const auto& [name, value] : options.metrics) {
    v1::Metric& metric = *request.add_metrics();
    metric.set_name(name);
    metric.set_value(value);
  }
  return absl::OkStatus();
}

}  // namespace

Save::Save(std::shared_ptr<Context> context, uint64_t sequence, const SaveOptions& options)
    : context_(std::move(context)),
      progress_(options.progress),
      step_(options.step.value_or(0)),
      retries_(context_->options.timeout) {
  const RunOptions& run = context_->options;
  request_.set_run(context_->url.run);
  if (options.step) request_.set_step(*options.step);
  request_.set_attempt(run.attempt.Bytes());
  request_.set_sequence(sequence);
  request_.set_rank(run.rank);
  request_.set_world_size(run.world_size);
  request_.set_overwrite(options.overwrite);
  request_.set_full(!run.incremental);
  const bool other_rules = run.keep.every() > 0 || run.keep.best() > 0;
  if (other_rules) *request_.mutable_keep() = run.keep;
  if (options.rules) *request_.mutable_keep() = *options.rules;
  request_.set_stands_for(options.ranks);
  request_.set_keep_last(std::max<int64_t>(run.keep_last, other_rules ? 1 : 0));
  request_.set_reserve_bytes(options.reserve);
  const auto parents = options.history ? options.history : context_->lineage.parents();
  if (parents) request_.set_job(parents->job());
  if (parents && !options.standalone) *request_.mutable_parents() = *parents;
  request_.set_origin(ThisProcess());
  request_.set_timeout_ms(absl::ToInt64Milliseconds(run.timeout));
}

absl::StatusOr<std::unique_ptr<Save>> Save::Start(std::shared_ptr<Context> context,
                                                  uint64_t sequence, const State& state,
                                                  const SaveOptions& options) {
  std::unique_ptr<Save> save(new Save(std::move(context), sequence, options));
  absl::StatusOr<std::shared_ptr<Upload>> upload =
      Upload::Prepare(*save->context_, save->demand_, state, options.ranks > 0);
  absl::Status status = upload.status();
  if (status.ok()) status = AddMetrics(options, save->request_);
  if (status.ok()) status = (*upload)->StartHashing(options.stream);
  // A rank with a bad state still begins, to tell the others rather than keep them waiting.
  if (!status.ok() && save->context_->options.world_size == 1) return status;
  // The caller waits for a server that is away only if it takes that to know the step.
  const absl::Status begun = options.step ? save->BeginOnce() : save->Begin();
  if (!begun.ok()) status.Update(options.step ? save->retries_.After(begun, {}) : begun);
  if (status.ok()) status = save->Launch(*upload, options);
  if (status.ok()) return save;
  if (save->session_ != nullptr) save->session_->End(status);
  return status;
}

absl::StatusOr<std::unique_ptr<Save>> Save::Open(std::shared_ptr<Context> context,
                                                 const SaveOptions& options) {
  std::unique_ptr<Save> save(new Save(std::move(context), 0, options));
  RETURN_IF_ERROR(AddMetrics(options, save->request_));
  RETURN_IF_ERROR(save->Begin());
  save->session_->SetWaiting(true);
  return save;
}

absl::Status Save::CheckOpen() {
  RETURN_IF_ERROR(session_->Renew());
  return KeepGoing(0, 0) ? session_->contact() : absl::CancelledError("cancelled");
}

absl::Status Save::Send(const State& state, const SaveOptions& options) {
  session_->SetWaiting(false);
  ASSIGN_OR_RETURN(const std::shared_ptr<Upload> upload,
                   Upload::Prepare(*context_, demand_, state));
  RETURN_IF_ERROR(upload->StartHashing(options.stream));
  return Launch(upload, options);
}

void Save::Send(std::shared_ptr<SaveSource> source) {
  session_->SetWaiting(false);
  thread_ = std::jthread(&Save::Run, this, std::move(source));
}

absl::Status Save::Launch(const std::shared_ptr<Upload>& upload, const SaveOptions& options) {
  CaptureOptions capture = options.capture;
  // Before the first update, nothing shows how much memory training needs.
  if (step() == 0 && !capture.gpu_budget) capture.gpu_budget = 0;
  const bool direct = session_ != nullptr &&
                      MayUseRdma(session_->endpoints(), context_->options.transport) &&
                      context_->options.rdma.staging != Staging::kAlways;
  RETURN_IF_ERROR(upload->StartCopying(capture, direct, options.stream, options.references));
  {
    const absl::MutexLock lock(&mutex_);
    free_to_seal_ = !options.hold;
  }
  // The upload is the thread's, which must not let go of the caller's memory under this one.
  thread_ = std::jthread(&Save::Run, this, upload);
  upload->AwaitHostDigests();
  return absl::OkStatus();
}

void Save::Decline(std::shared_ptr<Context> context, int64_t step, uint64_t sequence,
                   absl::string_view reason) {
  Save save(std::move(context), sequence, {.step = step});
  if (save.BeginOnce().ok()) save.session_->End(absl::InvalidArgumentError(reason));
}

absl::Status Save::BeginOnce(const CancelCheck& cancel_check) {
  v1::BeginSaveReply reply;
  const CancelCheck checked = [&] { return retries_.Check(cancel_check); };
  ServerStub* stub = &context_->servers.Pick();
  absl::Status begun = stub->Call(request_, reply, checked);
  for (int hops = 0; begun.ok() && !reply.coordinator().empty(); ++hops) {
    ASSIGN_OR_RETURN(stub, context_->servers.At(reply.coordinator()));
    begun = hops < 3 ? stub->Call(request_, reply, checked)
                     : absl::UnavailableError("the nodes do not agree on who coordinates the save");
  }
  request_.set_again(true);
  RETURN_IF_ERROR(begun);
  if (!request_.has_step()) step_ = reply.step();
  request_.set_step(reply.step());
  request_.set_replaces(reply.replaces());
  session_ = std::make_unique<Session>(*stub, reply.lease());
  const absl::MutexLock lock(&mutex_);
  id_ = reply.checkpoint();
  return absl::OkStatus();
}

absl::Status Save::Begin(const CancelCheck& cancel_check) {
  for (absl::Status begun = BeginOnce(cancel_check); !begun.ok(); begun = BeginOnce(cancel_check)) {
    RETURN_IF_ERROR(retries_.After(begun, cancel_check));
  }
  return absl::OkStatus();
}

std::string Save::id() {
  const absl::MutexLock lock(&mutex_);
  return id_;
}

bool Save::KeepGoing(uint64_t done, uint64_t total) {
  if (progress_ && !progress_(done, total)) Cancel();
  return !cancelled_;
}

void Save::Run(std::shared_ptr<SaveSource> source) {
  const absl::Status status = TryUntilDone(*source);
  report_.step = step_;
  report_.id = id();
  if (status.ok()) source->Saved();
  if (status.ok()) context_->lineage.Saved(step_, report_.id);
  if (absl::IsUnknown(status)) context_->lineage.MayHaveSaved(step_, report_.id);
  report_.duration = SteadyNow() - start_;
  if (!retries_.note().empty()) report_.fallbacks.push_back(retries_.note());
  if (session_ != nullptr) session_->End(status);
  session_.reset();
  source.reset();
  DropKeepAlives();

  const absl::MutexLock lock(&mutex_);
  outcome_ = Annotate(status, absl::StrCat("saving step ", step_));
  seen_ = absl::IsCancelled(status);
  ended_ = true;
}

absl::Status Save::TryUntilDone(SaveSource& source) {
  const CancelCheck cancel_check = [this] {
    return KeepGoing(0, 0) ? absl::OkStatus() : absl::CancelledError("cancelled");
  };
  while (true) {
    absl::Status status = Try(source, cancel_check);
    if (status.ok() || session_ == nullptr) return status;
    RETURN_IF_ERROR(retries_.After(status, *session_, cancel_check));
    session_->End(status, /*again=*/true);
    session_.reset();
    if (TakeStateBack(source)) continue;
    // The other ranks would wait for this one.
    if (request_.world_size() > 1) Begin(cancel_check).IgnoreError();
    return Error(status.code(), status.message(), "; ", kCannotStartOver);
  }
}

absl::Status Save::Try(SaveSource& source, const CancelCheck& cancel_check) {
  RETURN_IF_ERROR(source.MakeDifferences([&] {
    if (session_ != nullptr) session_->Progressed();  // A read back has its own deadlines.
    return cancel_check();
  }));
  if (!source.reads_in_place()) {
    RETURN_IF_ERROR(source.AwaitCopies([&] {
      if (session_ == nullptr) return retries_.Check(cancel_check);
      RETURN_IF_ERROR(cancel_check());
      return session_->Check();
    }));
    DoneWithState(source);
  }
  if (session_ == nullptr) RETURN_IF_ERROR(Begin(cancel_check));
  session_->Progressed();
  report_ = {.duration_to_capture = report_.duration_to_capture};
  RETURN_IF_ERROR(source.Send(
      *session_, std::bind_front(&Save::KeepGoing, this), [&] { DoneWithState(source); }, report_));
  RETURN_IF_ERROR(AwaitCommit());
  return Seal();
}

void Save::DoneWithState(SaveSource& source) {
  std::vector<std::shared_ptr<const void>> keep_alives = source.TakeKeepAlives();
  if (!source.reads_in_place()) keep_alives.clear();
  const absl::MutexLock lock(&mutex_);
  if (!std::exchange(captured_, true)) report_.duration_to_capture = SteadyNow() - start_;
  if (keep_alives_.empty()) keep_alives_ = std::move(keep_alives);
}

bool Save::TakeStateBack(SaveSource& source) {
  if (!source.reads_in_place()) return true;
  const absl::MutexLock lock(&mutex_);
  captured_ = told_captured_;
  return !told_captured_ || source.DoWithoutState();
}

void Save::DropKeepAlives() {
  std::vector<std::shared_ptr<const void>> dropped;  // After the lock, since that calls the caller.
  const absl::MutexLock lock(&mutex_);
  dropped.swap(keep_alives_);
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
  while (!mutex_.AwaitWithTimeout(absl::Condition(&free_to_seal_), kCheckInterval) && !cancelled_) {
    RETURN_IF_ERROR(session_->Check());
  }
  return absl::OkStatus();
}

absl::Status Save::Seal() {
  if (cancelled_) return absl::CancelledError("cancelled");
  v1::SealRequest request;
  request.set_session(session_->id());
  request.set_run(context_->url.run);
  request.set_checkpoint(id());
  // Only the seal's answer tells the outcome, so a cancellation asks and then waits a little.
  absl::Time give_up = absl::InfiniteFuture();
  std::optional<RetryPolicy> inquiry;  // Any node of a cluster can settle what became of a save.
  const CancelCheck cancel_check = [&] {
    if (!KeepGoing(report_.bytes, report_.bytes)) {
      give_up = std::min(give_up, SteadyNow() + Session::kBriefCallLimit);
      session_->End(absl::CancelledError("cancelled"));
    }
    if (SteadyNow() > give_up) return absl::CancelledError("cancelled");
    return inquiry ? inquiry->Check({}) : session_->contact();
  };
  const auto unknown = [](const absl::Status& last) {
    return Error(Code::kUnknown, "it may have been committed; look it up when the server is back: ",
                 last.message());
  };
  Backoff backoff({kCheckInterval, kCheckInterval});
  for (bool first = true;; first = false) {
    v1::SealReply reply;
    ServerStub& stub = inquiry ? context_->servers.Pick() : session_->stub();
    const ServerStub::Answer answer = stub.Try(
        request, reply, inquiry ? stub.silence_limit() : absl::InfiniteDuration(), cancel_check);
    if (answer.status.ok() && reply.lost()) {
      return absl::UnavailableError("the save's session has ended, and it was not committed");
    }
    const bool open = !answer.from_server || absl::IsUnknown(answer.status) ||
                      (inquiry && absl::IsUnavailable(answer.status));
    if (session_->clustered() && open &&
        (inquiry || answer.from_server || session_->node_silent())) {
      if (!inquiry) inquiry.emplace(context_->options.timeout);
      request.clear_session();
      request.set_inquiry(true);
      if (inquiry->After(absl::UnavailableError(answer.status.message()), cancel_check).ok())
        continue;
      return unknown(answer.status);
    }
    // A denial says nothing about an earlier seal that got no answer.
    if (answer.from_server && (first || !absl::IsPermissionDenied(answer.status))) {
      return cancelled_ && absl::IsAborted(answer.status) ? absl::CancelledError("cancelled")
                                                          : answer.status;
    }
    if (answer.from_server || !cancel_check().ok() || cancelled_) return unknown(answer.status);
    absl::SleepFor(backoff.Next());
  }
}

bool Save::Reaches(bool to_the_end, absl::Duration limit) {
  if (!to_the_end) demand_.AskedForCapture();
  if (to_the_end && limit > absl::ZeroDuration()) demand_.WaitsForTheEnd();
  const auto there = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return ended_ || (captured_ && !to_the_end);
  };
  {
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&there), limit)) return false;
    told_captured_ = true;
  }
  DropKeepAlives();
  return true;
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
  demand_.WaitsForTheEnd();
  const absl::MutexLock lock(&mutex_, absl::Condition(&ended_));
  return seen_ ? absl::OkStatus() : outcome_;
}

absl::Status Save::TakeUnseenFailure() {
  demand_.WaitsForTheEnd();
  const absl::MutexLock lock(&mutex_, absl::Condition(&ended_));
  return std::exchange(seen_, true) ? absl::OkStatus() : outcome_;
}

}  // namespace ckptd::client
