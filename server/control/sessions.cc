#include "server/control/sessions.h"

#include <algorithm>
#include <utility>

#include "common/limits.h"
#include "common/names.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// Clients renew every second.
constexpr absl::Duration kTimeToChangeTokens = absl::Seconds(3);
// A drain takes a reader that has been silent for this long to be done.
constexpr absl::Duration kReadersPause = absl::Seconds(5);

}  // namespace

uint64_t Sessions::BytesFor(const CheckpointReader* reader) {
  return kBytesPerSession + (reader == nullptr ? 0 : 4 * reader->manifest().root().ByteSizeLong());
}

absl::Status Sessions::Session::CheckRights(const Caller& caller) const {
  if (run.empty()) return absl::OkStatus();
  return writes ? caller.CheckWrite(run) : caller.CheckRead(run);
}

void Sessions::Session::NoteUse(absl::Time now) {
  if (!reading()) return;
  const uint64_t counted = grant->uses;
  if (std::exchange(uses, counted) != counted || grant->lanes + grant->waiting_links > 0)
    last_used = now;
}

void Sessions::Offer(const std::vector<v1::Endpoint>& endpoints) {
  const absl::MutexLock lock(&mutex_);
  endpoints_ = endpoints;
}

absl::StatusOr<Charge> Sessions::TakeMemory(uint64_t bytes) {
  Charge charge({&memory_});
  const absl::Status taken = charge.Add(bytes);
  if (taken.ok()) return charge;
  return Error(Code::kUnavailable, "no room for another session: ", taken.message());
}

bool Sessions::IsBeingRead(const std::string& id) const {
  return std::ranges::any_of(sessions_, [&](const auto& at) {
    return at.second.reading() && at.second.grant->reader->manifest().root().summary().id() == id;
  });
}

void Sessions::Open(const Caller& caller, Session session, v1::Lease& lease) {
  const std::string key = tickets_.NewKey(session.grant);
  lease.set_session(Id::Random().Bytes());
  lease.set_milliseconds(absl::ToInt64Milliseconds(options_.lease));
  lease.set_clustered(!ClusterOf(catalog_.cluster_node()).empty());
  lease.set_only_archived(session.bring_back != nullptr);
  for (const v1::Endpoint& endpoint : endpoints_) {
    if (endpoint.transport() == kGds && session.grant->probe()) continue;  // It has no files.
    *lease.add_endpoints() = endpoint;
    lease.mutable_endpoints()->rbegin()->set_ticket_key(key);
  }
  session.token = caller.token;
  session.last_used = options_.clock();
  session.expires = session.last_used + options_.lease;
  sessions_[lease.session()] = std::move(session);
  NoteContention();
}

void Sessions::NoteContention() {
  // Sessions that are not of a save count if they could be what fills the budget.
  const uint64_t others = sessions_.size() - std::min(sessions_.size(), saves_.ranks());
  memory_.SetContended(transactions_.size() > 1 || others * kBytesPerSession > memory_.limit() / 8);
}

absl::StatusOr<Sessions::Session*> Sessions::Use(const Caller& caller, const std::string& id) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return SessionGone();
  Session& session = found->second;
  RETURN_IF_ERROR(session.CheckRights(caller));
  session.token = caller.token;
  session.revoked = false;
  session.expires = options_.clock() + options_.lease;
  if (session.save != nullptr) RETURN_IF_ERROR(session.save->outcome().value_or(absl::OkStatus()));
  return &session;
}

absl::Status Sessions::CheckSettled(const std::string& run) {
  const absl::MutexLock lock(&mutex_);
  return saves_.CheckSettled(run);
}

absl::Status Sessions::List(const Caller& caller, const v1::ListRequest& request,
                            v1::ListReply& reply) {
  if (!request.run().empty()) RETURN_IF_ERROR(CheckRunName(request.run()));
  RETURN_IF_ERROR(request.under() ? caller.CheckList(request.run())
                                  : caller.CheckRead(request.run()));
  if (caller.MayRead(request.run())) RETURN_IF_ERROR(CheckSettled(request.run()));
  return catalog_.List(request, [&](const std::string& run) { return caller.MayRead(run); }, reply);
}

absl::Status Sessions::Overview(const Caller& caller, const v1::OverviewRequest& request,
                                v1::OverviewReply& reply) {
  RETURN_IF_ERROR(caller.CheckList(request.run()));
  const auto visible = [&](const std::string& run) {
    return Covers(request.run(), run) && caller.MayRead(run);
  };
  RETURN_IF_ERROR(catalog_.Overview(visible, reply));
  auto& quotas = *reply.mutable_quotas();
  const auto unrelated = [&](const v1::OverviewReply::Quota& quota) {
    return !visible(Covers(quota.prefix(), request.run()) ? request.run() : quota.prefix());
  };
  quotas.erase(std::remove_if(quotas.begin(), quotas.end(), unrelated), quotas.end());
  const absl::MutexLock lock(&mutex_);
  if (ClusterOf(catalog_.cluster_node()).empty()) saves_.Describe(visible, reply);
  return absl::OkStatus();
}

void Sessions::Describe(v1::InspectReply& reply) {
  const absl::MutexLock lock(&mutex_);
  reply.mutable_endpoints()->Add(endpoints_.begin(), endpoints_.end());
  reply.set_sessions(sessions_.size());
  reply.set_saves(saves_.going_on());
  reply.set_metadata_bytes(memory_.used());
  reply.set_metadata_limit(memory_.limit());
}

absl::Status Sessions::Find(const Caller& caller, const v1::FindRequest& request,
                            v1::FindReply& reply) {
  const std::string& run = request.run();
  RETURN_IF_ERROR(CheckRunName(run));
  RETURN_IF_ERROR(caller.CheckRead(run));
  RETURN_IF_ERROR(CheckSettled(run));
  ASSIGN_OR_RETURN(Catalog::Found found, catalog_.Find(request));
  ASSIGN_OR_RETURN(Charge memory, TakeMemory(BytesFor(found.reader.get())));
  *reply.mutable_checkpoint() = std::move(found.checkpoint);
  const absl::MutexLock lock(&mutex_);
  if (draining_ && !(request.has_id() && IsBeingRead(request.id()))) return ShuttingDown();
  Open(caller,
       {.run = run,
        .memory = std::move(memory),
        .grant = std::shared_ptr<Grant>(
            new Grant{.reader = std::move(found.reader), .owner = OwnerOf(caller, run)}),
        .assess = std::move(found.assess),
        .locate = std::move(found.locate),
        .bring_back = std::move(found.bring_back)},
       *reply.mutable_lease());
  return absl::OkStatus();
}

absl::Status Sessions::ReadManifest(const Caller& caller, const v1::ReadManifestRequest& request,
                                    v1::ReadManifestReply& reply) {
  std::shared_ptr<CheckpointReader> reader;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(caller, request.session()));
    if (!session->reading()) return absl::InvalidArgumentError("the session is not a reader's");
    reader = session->grant->reader;
    ++session->grant->uses;
  }
  absl::Status status = reader->ReadPage(request, reply);
  if (absl::IsDataLoss(status)) reader->NoteDamage();
  return status;
}

absl::Status Sessions::BringBack(const Caller& caller, const v1::BringBackRequest& request,
                                 v1::BringBackReply& reply) {
  Catalog::Retriever bring_back;
  std::shared_ptr<CheckpointReader> reader;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(caller, request.session()));
    if (!session->bring_back) return absl::OkStatus();
    bring_back = session->bring_back;
    reader = session->grant->reader;
  }
  const absl::StatusOr<uint64_t> left =
      bring_back({request.packs().data(), static_cast<size_t>(request.packs_size())});
  if (absl::IsDataLoss(left.status())) reader->NoteDamage();
  reply.set_bytes_left(left.value_or(0));
  return left.status();
}

absl::Status Sessions::Assess(const Caller& caller, const v1::AssessRequest& request,
                              v1::AssessReply& reply) {
  Catalog::Assessor assess;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(caller, request.session()));
    assess = session->assess;
  }
  if (!assess) return absl::InvalidArgumentError("the session has found no checkpoint");
  ASSIGN_OR_RETURN(*reply.mutable_advice(), assess(request.whole()));
  return absl::OkStatus();
}

absl::Status Sessions::Locate(const Caller& caller, const v1::LocateRequest& request,
                              v1::Placement& reply) {
  Catalog::Locator locate;
  {
    const absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(const Session* session, Use(caller, request.session()));
    locate = session->locate;
    if (session->save != nullptr && session->save->transaction() != nullptr) {
      locate = std::bind_front(&SaveTransaction::Locate, session->save->transaction());
      reply.mutable_attach()->set_rank(session->rank);
    }
  }
  return locate ? locate(reply) : absl::InvalidArgumentError("the session has no placement");
}

absl::Status Sessions::Attach(const Caller& caller, const v1::AttachRequest& request,
                              v1::Lease& lease) {
  const std::string& run = request.run();
  RETURN_IF_ERROR(CheckRunName(run));
  RETURN_IF_ERROR(request.has_rank() ? caller.CheckWrite(run) : caller.CheckRead(run));
  ClusterNode* node = catalog_.cluster_node();
  if (node == nullptr) return NoCluster();
  ASSIGN_OR_RETURN(const ClusterNode::Attached attached, node->Attach(request));
  ASSIGN_OR_RETURN(Charge memory, TakeMemory(BytesFor(attached.reader.get())));
  const absl::MutexLock lock(&mutex_);
  if (draining_ && !request.has_rank() && !IsBeingRead(request.checkpoint())) return ShuttingDown();
  Open(caller,
       {.run = run,
        .writes = request.has_rank(),
        .memory = std::move(memory),
        .grant = std::shared_ptr<Grant>(new Grant{.put_target = attached.put_target,
                                                  .rank = request.rank(),
                                                  .reader = attached.reader,
                                                  .owner = OwnerOf(caller, run)})},
       lease);
  return absl::OkStatus();
}

absl::Status Sessions::BeginProbe(const Caller& caller, const v1::BeginProbeRequest& /*request*/,
                                  v1::Lease& lease) {
  ASSIGN_OR_RETURN(Charge memory, TakeMemory(kBytesPerSession));
  const absl::MutexLock lock(&mutex_);
  if (draining_) return ShuttingDown();
  Open(caller,
       {.memory = std::move(memory),
        .grant = std::shared_ptr<Grant>(new Grant{.owner = Id::Random().Hex()})},
       lease);
  return absl::OkStatus();
}

absl::Status Sessions::Renew(const Caller& caller, const v1::RenewRequest& request,
                             v1::RenewReply& reply) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Session* const session, Use(caller, request.session()));
  if (session->save != nullptr && session->progress != request.progress()) {
    session->progress = request.progress();
    session->save->Progressed(options_.clock());
  }
  if (session->grant != nullptr && session->grant->waiting_links > 0)
    reply.set_lane_turns(options_.lane_turns());
  return absl::OkStatus();
}

absl::Status Sessions::End(const Caller& caller, const v1::EndRequest& request,
                           v1::Empty& /*reply*/) {
  decltype(sessions_)::node_type ended;  // Freed after the lock.
  const absl::MutexLock lock(&mutex_);
  const auto found = sessions_.find(request.session());
  if (found == sessions_.end()) return absl::OkStatus();
  const Session& session = found->second;
  RETURN_IF_ERROR(session.CheckRights(caller));
  if (session.save != nullptr) {
    if (request.again()) session.save->StartOver(session.rank);
    const auto cause = static_cast<Code>(request.cause());
    session.save->GiveUp(
        session.rank,
        Error(cause > Code::kOk && cause <= Code::kUnauthenticated ? cause : Code::kAborted,
              Printable(request.reason().substr(0, kKiB))));
    // Its seal may be repeated, and must find the save.
    if (session.save->committing()) return absl::OkStatus();
  }
  ended = sessions_.extract(found);
  return absl::OkStatus();
}

void Sessions::CheckDeadlines() {
  tickets_.Prune();
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = options_.clock();
  for (auto at = sessions_.begin(); at != sessions_.end();) {
    Session& session = at->second;
    const bool lapsed = now > session.expires;
    if (session.save != nullptr) {
      if (lapsed && session.revoked) {
        session.save->Abort(
            Error(Code::kAborted, "the token of rank ", session.rank, " was revoked"));
      }
      if (lapsed) session.save->Lose(session.rank, options_.lease, now);
      if (session.save->transaction() == nullptr) session.grant.reset();
    }
    session.NoteUse(now);
    const bool ended = lapsed && (session.save == nullptr || !session.save->committing());
    at = ended ? sessions_.erase(at) : std::next(at);
  }
  saves_.CheckDeadlines(now);
  NoteContention();
  commits_.remove_if([](const std::future<void>& commit) {
    return commit.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
}

void Sessions::FreeEnded() {
  std::vector<std::shared_ptr<SaveTransaction>> ended;
  {
    const absl::MutexLock lock(&mutex_);
    for (std::shared_ptr<SaveTransaction>& transaction : transactions_) {
      if (transaction.use_count() == 1) ended.push_back(std::move(transaction));
    }
  }
  if (ended.empty()) return;
  ended.clear();
  const absl::MutexLock lock(&mutex_);
  transactions_.remove(nullptr);  // Only now, since their memory counted until now.
}

void Sessions::Review(Tokens& tokens) {
  const absl::MutexLock lock(&mutex_);
  std::map<TokenHash, std::shared_ptr<const Caller>> callers;
  for (auto& [id, session] : sessions_) {
    const auto [at, fresh] = callers.try_emplace(session.token);
    if (fresh) at->second = tokens.Find(session.token);
    if (at->second != nullptr && session.CheckRights(*at->second).ok()) continue;
    session.revoked = true;
    session.expires = std::min(session.expires, options_.clock() + kTimeToChangeTokens);
  }
}

bool Sessions::Drain() {
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  const absl::Time now = options_.clock();
  for (auto& [id, session] : sessions_) {
    session.NoteUse(now);
    if (session.reading() && now - session.last_used < kReadersPause) return false;
  }
  return saves_.going_on() == 0;
}

void Sessions::Close() {
  std::list<std::future<void>> commits;  // Waited for once the lock is released.
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  saves_.AbortAll(ShuttingDown());
  commits.swap(commits_);
}

}  // namespace ckptd::server
