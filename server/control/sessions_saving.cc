// A rank's way through a save: it begins, declares and seals, and the last to seal commits.
#include <utility>

#include "common/limits.h"
#include "common/names.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "server/control/sessions.h"

namespace ckptd::server {
namespace {

absl::Status CheckRequest(const v1::BeginSaveRequest& request) {
  RETURN_IF_ERROR(CheckRunName(request.run()));
  if (request.step() < 0 || request.keep_last() < 0 || request.keep().every() < 0 ||
      request.keep().best() < 0 || request.timeout_ms() <= 0 || request.rank() < 0 ||
      request.rank() >= request.world_size() || request.world_size() > kMaxWorldSize ||
      request.stands_for() < 0 || request.stands_for() > kMaxWorldSize ||
      (request.stands_for() > 1 && request.world_size() > 1) || !Id::FromBytes(request.attempt()) ||
      (request.world_size() > 1 && !request.has_step())) {
    return absl::InvalidArgumentError(
        "a save's step, rank, world size, attempt, retention or timeout is out of range");
  }
  if (request.has_keep() && !request.keep().metric().empty())
    RETURN_IF_ERROR(CheckMetricNames({request.keep().metric()}));
  std::vector<std::string> names;
  names.reserve(request.metrics_size());
  for (const v1::Metric& metric : request.metrics()) names.push_back(metric.name());
  return CheckMetricNames(names);
}

}  // namespace

absl::Status Sessions::BeginSave(const Caller& caller, const v1::BeginSaveRequest& request,
                                 v1::BeginSaveReply& reply) {
  const std::string& run = request.run();
  RETURN_IF_ERROR(CheckRequest(request));
  RETURN_IF_ERROR(caller.CheckWrite(run));
  ASSIGN_OR_RETURN(Charge memory, TakeMemory(kBytesPerSession));
  // Outside the lock, since in a cluster it asks etcd.
  const absl::StatusOr<SaveTarget> target = catalog_.Prepare(request);
  if (target.ok() && !target->elsewhere.empty()) {
    reply.set_coordinator(target->elsewhere);
    return absl::OkStatus();
  }

  std::shared_ptr<SaveCoordinator> save;
  std::shared_ptr<SaveTransaction> transaction;
  {
    const absl::MutexLock lock(&mutex_);
    const auto make = [&]() -> absl::StatusOr<std::shared_ptr<SaveCoordinator>> {
      mutex_.AssertHeld();
      if (draining_) return ShuttingDown();
      RETURN_IF_ERROR(target.status());
      ASSIGN_OR_RETURN(Charge own, TakeMemory(kBytesPerSession + request.ByteSizeLong()));
      const Id id = Id::Random();
      transactions_.push_back(catalog_.Begin(request, *target, id, Charge({&memory_})));
      return std::make_shared<SaveCoordinator>(request, caller.name, *target, id,
                                               transactions_.back(), std::move(own),
                                               options_.clock(), options_.events);
    };
    ASSIGN_OR_RETURN(save, saves_.Join(request, make, options_.clock()));
    if (target.ok() && !target->history.ok()) {
      save->Abort(target->history);
      return target->history;
    }
    transaction = save->transaction();
    Open(caller,
         {.run = run,
          .writes = true,
          .memory = std::move(memory),
          .grant = std::shared_ptr<Grant>(new Grant{
              .put_target = transaction, .rank = request.rank(), .owner = OwnerOf(caller, run)}),
          .save = save,
          .rank = request.rank()},
         *reply.mutable_lease());
  }
  if (absl::Status opened = transaction->Open(); !opened.ok()) {
    const absl::MutexLock lock(&mutex_);
    save->Abort(opened);
    sessions_.erase(reply.lease().session());
    return opened;
  }
  reply.set_step(save->step());
  reply.set_checkpoint(save->id().Bytes());
  reply.set_replaces(save->replaces());
  return absl::OkStatus();
}

absl::Status Sessions::Declare(const Caller& caller, const v1::DeclareRequest& request,
                               v1::DeclareReply& reply) {
  std::shared_ptr<SaveCoordinator> save;
  std::shared_ptr<SaveTransaction> transaction;
  int32_t rank = 0;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(caller, request.session()));
    save = session->save;
    rank = session->rank;
    if (save != nullptr && session->grant != nullptr) transaction = save->transaction();
  }
  if (transaction == nullptr) return absl::InvalidArgumentError("the session has no open save");
  absl::Status status = transaction->pending().Declare(rank, save->ranks_each(), request, reply);
  bool due = false;
  if (status.ok()) {
    const absl::MutexLock lock(&mutex_);
    due = save->Declared(rank, request.last(), options_.clock());
  }
  if (due) {
    transaction->pending().Assign(rank, reply);
    status = transaction->Assigned();
  }
  reply.set_wait(request.last() && !due);
  const absl::MutexLock lock(&mutex_);
  if (!status.ok()) save->Abort(status);
  return status;
}

void Sessions::Seal(const Caller& caller, const v1::SealRequest& request,
                    const SaveCoordinator::Waiter& waiter) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = sessions_.find(request.session());
    if (found != sessions_.end() && found->second.save != nullptr) {
      Session& session = found->second;
      if (const absl::Status allowed = session.CheckRights(caller); !allowed.ok())
        return waiter(allowed);
      session.grant.reset();  // Its lanes go back before it waits.
      session.save->Progressed(options_.clock());
      if (session.save->Seal(session.rank, waiter)) Commit(session.save);
      return;
    }
  }
  const absl::Status allowed = caller.CheckRead(request.run());
  waiter(allowed.ok() ? Recall(request) : allowed);
}

void Sessions::Commit(const std::shared_ptr<SaveCoordinator>& save) {
  auto work = [this, save, commit = save->StartCommit(options_.clock())]() mutable {
    const absl::Status outcome = std::exchange(commit, nullptr)();
    const absl::MutexLock lock(&mutex_);
    save->Finish(outcome);
  };
  commits_.push_back(std::async(std::launch::async, std::move(work)));
}

absl::Status Sessions::Recall(const v1::SealRequest& request) {
  absl::Status found = CheckSettled(request.run());
  if (found.ok()) found = catalog_.Recall(request.run(), request.checkpoint());
  if (absl::IsNotFound(found)) return SessionGone();
  return found.ok() ? found : Error(Code::kUnknown, "the outcome is unknown: ", found.message());
}

}  // namespace ckptd::server
