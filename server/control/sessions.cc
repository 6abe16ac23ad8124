#include "server/control/sessions.h"

#include <chrono>
#include <future>
#include <iterator>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/link_messages.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

absl::Status Gone() {
  return absl::UnavailableError("the session has ended: its lease lapsed, or the server restarted");
}

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

absl::Status CheckRequest(const v1::BeginSaveRequest& request) {
  RETURN_IF_ERROR(CheckRunName(request.run()));
  if (request.step() < 0 || request.keep_last() < 0 || request.timeout_ms() <= 0 ||
      request.rank() < 0 || request.rank() >= request.world_size() ||
      request.world_size() > kMaxWorldSize || !Id::FromBytes(request.attempt()) ||
      (request.world_size() > 1 && !request.has_step())) {
    return absl::InvalidArgumentError(
        "a save's step, rank, world size, attempt, retention or timeout is out of range");
  }
  return absl::OkStatus();
}

}  // namespace

void Sessions::Offer(const std::vector<v1::Endpoint>& endpoints) {
  const absl::MutexLock lock(&mutex_);
  endpoints_.insert(endpoints_.end(), endpoints.begin(), endpoints.end());
}

void Sessions::Open(Session session, v1::Lease& lease) {
  const std::string ticket = Id::Random().Bytes();
  lease.set_session(Id::Random().Bytes());
  lease.set_milliseconds(absl::ToInt64Milliseconds(lease_));
  for (const v1::Endpoint& endpoint : endpoints_) {
    if (endpoint.transport() == kGds && session.grant->probe()) continue;  // It has no files.
    *lease.add_endpoints() = endpoint;
    lease.mutable_endpoints()->rbegin()->set_ticket(ticket);
  }
  session.expires = clock_() + lease_;
  tickets_[ticket] = session.grant;
  sessions_[lease.session()] = std::move(session);
}

absl::StatusOr<Sessions::Session*> Sessions::Use(const std::string& id) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return Gone();
  Session& session = found->second;
  session.expires = clock_() + lease_;
  if (session.save != nullptr) RETURN_IF_ERROR(session.save->outcome().value_or(absl::OkStatus()));
  return &session;
}

absl::Status Sessions::BeginSave(const v1::BeginSaveRequest& request, v1::BeginSaveReply& reply) {
  RETURN_IF_ERROR(CheckRequest(request));
  // Outside the lock, since a commit may hold the catalog for a while.
  const auto step = request.has_step() ? std::optional(request.step()) : std::nullopt;
  const absl::StatusOr<Catalog::Target> target =
      catalog_.Prepare(request.run(), step, request.overwrite());
  Draft::FindBase find_base;
  if (!request.full()) find_base = [this, run = request.run()] { return catalog_.BaseFor(run); };
  auto draft = std::make_shared<Draft>(packs_, std::move(find_base));
  if (target.ok() && request.world_size() == 1 && request.reserve_bytes() > 0) {
    RETURN_IF_ERROR(draft->Reserve(request.reserve_bytes()));
  }

  const absl::MutexLock lock(&mutex_);
  if (closed_) return ShuttingDown();
  const SaveKey key(request.run(), request.attempt(), step, request.sequence());
  auto found = saves_.find(key);
  if (found == saves_.end() || (found->second->outcome() && !found->second->Expects(clock_()))) {
    RETURN_IF_ERROR(target.status());
    found = saves_
                .insert_or_assign(
                    key, std::make_shared<Save>(request, *target, std::move(draft), clock_()))
                .first;
  }
  const std::shared_ptr<Save>& save = found->second;
  for (const auto& [other_key, other] : saves_) {
    if (other != save && std::get<0>(other_key) == request.run() &&
        std::get<1>(other_key) == request.attempt()) {
      other->Overtake(*save, request);
    }
  }
  RETURN_IF_ERROR(save->Join(request, clock_()));
  Open({.grant = std::shared_ptr<Grant>(new Grant{.draft = save->draft(), .rank = request.rank()}),
        .save = save,
        .rank = request.rank()},
       *reply.mutable_lease());
  reply.set_step(save->step());
  reply.set_checkpoint(save->id().Bytes());
  return absl::OkStatus();
}

absl::Status Sessions::Declare(const v1::DeclareRequest& request, v1::DeclareReply& reply) {
  Session session;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* found, Use(request.session()));
    session = *found;
  }
  if (session.grant == nullptr || session.save == nullptr) {
    return absl::InvalidArgumentError("the session has no open save");
  }
  absl::Status declared = session.grant->draft->Declare(session.rank, request, reply);
  bool due = false;
  {
    const absl::MutexLock lock(&mutex_);
    if (!declared.ok()) {
      session.save->Abort(declared);
      return declared;
    }
    due = session.save->Declared(session.rank, request.last(), clock_());
  }
  if (due) session.grant->draft->Assign(session.rank, reply);
  reply.set_wait(request.last() && !due);
  return absl::OkStatus();
}

void Sessions::Seal(const v1::SealRequest& request, const Save::Waiter& waiter) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = sessions_.find(request.session());
    if (found != sessions_.end() && found->second.save != nullptr) {
      Session& session = found->second;
      session.grant.reset();  // Its lanes go back before it waits.
      session.save->Progressed(clock_());
      if (session.save->Seal(session.rank, waiter)) Commit(session.save);
      return;
    }
  }
  waiter(Recall(request));
}

void Sessions::Commit(const std::shared_ptr<Save>& save) {
  auto work = [this, save, commit = save->StartCommit(catalog_, clock_())]() mutable {
    // Freeing a large draft is slow, so that comes after the answer.
    const auto owned = std::exchange(commit, nullptr);
    const absl::Status outcome = owned();
    const absl::MutexLock lock(&mutex_);
    save->Finish(outcome);
  };
  commits_.push_back(std::async(std::launch::async, std::move(work)));
}

absl::Status Sessions::Recall(const v1::SealRequest& request) {
  v1::FindRequest find;
  find.set_run(request.run());
  find.set_id(request.checkpoint());
  absl::Status found = CheckSettled(request.run());
  if (found.ok()) found = catalog_.Find(find).status();
  if (absl::IsNotFound(found)) return Gone();
  return found.ok() ? found : Error(Code::kUnknown, "the outcome is unknown: ", found.message());
}

absl::Status Sessions::CheckSettled(const std::string& run) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [key, save] : saves_) {
    if (std::get<0>(key) == run && save->overdue()) {
      return Error(Code::kUnavailable, "the server's disks are still committing step ",
                   save->step());
    }
  }
  return absl::OkStatus();
}

absl::Status Sessions::List(const v1::ListRequest& request, v1::ListReply& reply) {
  RETURN_IF_ERROR(CheckSettled(request.run()));
  return catalog_.List(request, reply);
}

absl::Status Sessions::Find(const v1::FindRequest& request, v1::FindReply& reply) {
  RETURN_IF_ERROR(CheckRunName(request.run()));
  RETURN_IF_ERROR(CheckSettled(request.run()));
  ASSIGN_OR_RETURN(Catalog::Found found, catalog_.Find(request));
  *reply.mutable_checkpoint() = std::move(found.checkpoint);
  const absl::MutexLock lock(&mutex_);
  Open({.grant = std::shared_ptr<Grant>(new Grant{.reader = std::move(found.reader)})},
       *reply.mutable_lease());
  return absl::OkStatus();
}

absl::Status Sessions::ReadManifest(const v1::ReadManifestRequest& request,
                                    v1::ReadManifestReply& reply) {
  std::shared_ptr<Reader> reader;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(request.session()));
    if (session->grant != nullptr) reader = session->grant->reader;
  }
  if (reader == nullptr) return absl::InvalidArgumentError("the session is not a reader's");
  return reader->ReadPage(request, reply);
}

void Sessions::BeginProbe(v1::Lease& lease) {
  const absl::MutexLock lock(&mutex_);
  Open({.grant = std::make_shared<Grant>()}, lease);
}

absl::Status Sessions::Renew(const v1::RenewRequest& request, v1::RenewReply& reply) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Session* const session, Use(request.session()));
  if (session->save != nullptr && session->progress != request.progress()) {
    session->progress = request.progress();
    session->save->Progressed(clock_());
  }
  if (session->grant != nullptr && session->grant->waiting_links > 0) {
    reply.set_lane_turns(lanes_.turns());
  }
  return absl::OkStatus();
}

void Sessions::End(const v1::EndRequest& request) {
  const absl::MutexLock lock(&mutex_);
  const auto found = sessions_.find(request.session());
  if (found == sessions_.end()) return;
  if (const Session& session = found->second; session.save != nullptr) {
    session.save->Abort(Error(Code::kAborted, "rank ", session.rank,
                              " gave up the save: ", Printable(request.reason().substr(0, kKiB))));
    if (session.save->committing()) return;  // Its seal may be repeated, and must find the save.
  }
  sessions_.erase(found);
}

absl::StatusOr<std::weak_ptr<const Grant>> Sessions::Admit(const v1::Hello& hello) {
  if (hello.protocol_version() != kProtocolVersion) {
    return Error(Code::kUnimplemented, "the server's links speak protocol ", kProtocolVersion);
  }
  const absl::MutexLock lock(&mutex_);
  const auto found = tickets_.find(hello.ticket());
  if (found == tickets_.end() || found->second.expired()) return Gone();
  return found->second;
}

void Sessions::Tick() {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = clock_();
  for (auto at = sessions_.begin(); at != sessions_.end();) {
    Session& session = at->second;
    const bool lapsed = now > session.expires;
    if (session.save != nullptr) {
      if (lapsed) {
        session.save->Abort(Error(Code::kAborted, "rank ", session.rank,
                                  " was lost: no sign of life for ", absl::FormatDuration(lease_)));
      }
      if (session.save->draft() == nullptr) session.grant.reset();
    }
    const bool ended = lapsed && (session.save == nullptr || !session.save->committing());
    at = ended ? sessions_.erase(at) : std::next(at);
  }
  for (const auto& [key, save] : saves_) save->CheckDeadlines(now);
  std::erase_if(saves_,
                [&](const auto& at) { return at.second->outcome() && !at.second->Expects(now); });
  std::erase_if(tickets_, [](const auto& at) { return at.second.expired(); });
  commits_.remove_if([](const std::future<void>& commit) {
    return commit.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
}

void Sessions::Close() {
  std::list<std::future<void>> commits;  // Waited for once the lock is released.
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  for (const auto& [key, save] : saves_) save->Abort(ShuttingDown());
  commits.swap(commits_);
}

}  // namespace ckptd::server
