#include "client/run/run.h"

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "client/control/retry_policy.h"
#include "client/run/exit_guard.h"
#include "client/transport/routes.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

absl::Status CheckOptions(const RunOptions& options) {
  if (options.world_size < 1 || options.world_size > kMaxWorldSize) {
    return Error(Code::kInvalidArgument, "world_size is ", options.world_size,
                 "; it must be from 1 to ", kMaxWorldSize);
  }
  if (options.rank < 0 || options.rank >= options.world_size) {
    return Error(Code::kInvalidArgument, "rank is ", options.rank, " and world_size is ",
                 options.world_size);
  }
  if (options.keep_last < 0) return absl::InvalidArgumentError("keep_last is negative");
  if (options.keep.every() < 0) return absl::InvalidArgumentError("keep_every is negative");
  if (options.keep.best() < 0) return absl::InvalidArgumentError("keep_best is negative");
  if (options.keep.best() > 0)
    RETURN_IF_ERROR(Annotate(CheckMetricNames({options.keep.metric()}), "keep_best"));
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the timeout is negative");
  }
  return CheckTransportName(options.transport);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Context>> Connect(absl::string_view url, RunOptions options,
                                                 std::optional<Staging> staging) {
  KeepLibrariesThroughExit();
  ASSIGN_OR_RETURN(Url parsed, ParseUrl(url));
  if (parsed.step) {
    return Error(
        Code::kInvalidArgument, parsed.ToString(),
        " has a step; open the run, and give the step to the call that needs it",
        parsed.folder.empty() ? "" : ". If that is the folder's name, end it with a slash");
  }
  RETURN_IF_ERROR(CheckOptions(options));
  ASSIGN_OR_RETURN(options.rdma, RdmaOptions::FromEnvironment());
  options.rdma.staging = staging.value_or(options.rdma.staging);
  // Those in the environment are for other servers than a folder's.
  const bool folder = !parsed.folder.empty();
  ASSIGN_OR_RETURN(Credentials credentials,
                   folder ? Credentials() : Credentials::Load(options.credentials));
  auto context =
      std::make_shared<Context>(std::move(parsed), std::move(options), std::move(credentials));
  RETURN_IF_ERROR(folder
                      ? context->servers.ConnectFolder(context->url, context->options.must_resume)
                      : context->servers.Connect(context->url.servers));
  return context;
}

absl::Status List(Context& context, bool under,
                  const std::function<void(const v1::Checkpoint&)>& visit) {
  v1::ListRequest request;
  request.set_run(context.url.run);
  request.set_under(under);
  v1::ListReply reply;
  do {
    absl::Status listed =
        RetryPolicy(context.options.timeout).Call(context.servers, request, reply, {});
    // A folder that has no store yet is a run that has no checkpoints yet.
    if (!listed.ok()) return absl::IsNotFound(listed) && !under ? absl::OkStatus() : listed;
    for (const v1::Checkpoint& checkpoint : reply.checkpoints()) {
      visit(checkpoint);
      *request.mutable_after() = checkpoint.summary();
    }
  } while (reply.more());
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Run>> Run::Open(absl::string_view url, RunOptions options) {
  ASSIGN_OR_RETURN(const Url parsed, ParseUrl(url));
  if (parsed.run.empty()) {
    return Error(Code::kInvalidArgument, parsed.ToString(), " names no run; add /RUN");
  }
  if (options.world_size == 1) options.attempt = Id::Random();
  ASSIGN_OR_RETURN(std::shared_ptr<Context> context, Connect(url, std::move(options)));
  return std::unique_ptr<Run>(new Run(std::move(context)));
}

Run::~Run() {
  if (last_ != nullptr && last_->AwaitUnseenFailure().ok()) ForgetAtExit(last_);
}

absl::Status Run::WaitLocked() {
  if (last_ == nullptr) return absl::OkStatus();
  absl::Status failure = last_->TakeUnseenFailure();
  ForgetAtExit(std::exchange(last_, nullptr));
  return failure;
}

absl::Status Run::Wait() {
  const absl::MutexLock lock(&mutex_);
  return WaitLocked();
}

absl::StatusOr<std::shared_ptr<Save>> Run::StartSave(const State& state, SaveOptions options) {
  if (context_->options.attempt == Id()) {
    return absl::InvalidArgumentError(
        "saving from several ranks needs an attempt id: make one on one rank, and send it to the "
        "others");
  }
  if (!options.step && context_->options.world_size > 1) {
    return absl::InvalidArgumentError(
        "saving from several ranks needs a step, which is what pairs their states");
  }
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(WaitLocked());
  const uint64_t sequence = CountTry(options.step);
  options.references = references_;
  ASSIGN_OR_RETURN(last_, Save::Start(context_, sequence, state, options));
  AwaitAtExit(last_);
  return last_;
}

void Run::Decline(int64_t step, absl::string_view reason) {
  if (context_->options.world_size == 1) return;
  const absl::MutexLock lock(&mutex_);
  if (last_ != nullptr) last_->AwaitUnseenFailure().IgnoreError();
  Save::Decline(context_, step, CountTry(step), reason);
}

uint64_t Run::CountTry(std::optional<int64_t> step) {
  if (std::exchange(step_, step) != step) tries_ = 0;
  return tries_++;
}

absl::StatusOr<uint64_t> Run::Remove(std::optional<int64_t> step) {
  v1::RemoveRequest request;
  request.set_all(true);
  if (step) request.set_step(*step);
  ASSIGN_OR_RETURN(const uint64_t removed, SendRemoval(request));
  context_->lineage.Removed(step);
  return removed;
}

absl::StatusOr<uint64_t> Run::Rewind(int64_t step) {
  RETURN_IF_ERROR(Wait());
  v1::RemoveRequest request;
  request.set_after(step);
  ASSIGN_OR_RETURN(const uint64_t removed, SendRemoval(request));
  context_->lineage.Rewound(step);
  return removed;
}

absl::StatusOr<uint64_t> Run::SendRemoval(v1::RemoveRequest request) {
  request.set_run(context_->url.run);
  v1::RemoveReply reply;
  // It cannot be repeated, so it must go to a node that works.
  if (context_->servers.clustered()) {
    v1::ListRequest nothing;
    nothing.set_run(request.run());
    nothing.mutable_after()->set_run(request.run());
    nothing.mutable_after()->set_step(INT64_MAX);
    v1::ListReply ignored;
    RETURN_IF_ERROR(
        RetryPolicy(context_->options.timeout).Call(context_->servers, nothing, ignored, {}));
  }
  // No other node will be tried, so this one has the whole timeout.
  RETURN_IF_ERROR(
      context_->servers.Pick().Try(request, reply, context_->options.timeout, {}).status);
  return reply.removed();
}

absl::Status Run::Pin(int64_t step, bool pinned) {
  v1::PinRequest request;
  request.set_run(context_->url.run);
  request.set_step(step);
  request.set_pinned(pinned);
  v1::Empty reply;
  return RetryPolicy(context_->options.timeout).Call(context_->servers, request, reply, {});
}

}  // namespace ckptd::client
