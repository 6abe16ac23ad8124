#include "server/cluster/metadata/metadata_store.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/time/clock.h"
#include "common/backoff.h"
#include "common/limits.h"
#include "common/log.h"
#include "server/cluster/metadata/keys.h"

namespace ckptd::server {
namespace {

// Repeats an attempt that another change has overtaken.
absl::Status UntilWritten(const std::function<absl::StatusOr<bool>()>& attempt) {
  constexpr int kMaxConflicts = 40;
  Backoff backoff({absl::Milliseconds(4), absl::Milliseconds(100), /*jitter=*/true});
  for (int tried = 0; tried < kMaxConflicts; ++tried) {
    ASSIGN_OR_RETURN(const bool written, attempt());
    if (written) return absl::OkStatus();
    absl::SleepFor(backoff.Next());
  }
  return absl::UnavailableError("too many nodes are changing the same records in etcd");
}

}  // namespace

absl::Status UnknownAsUnavailable(const absl::Status& status) {
  if (!absl::IsUnknown(status)) return status;
  return Error(Code::kUnavailable, "the change may or may not have been made: ", status.message());
}

void MetadataStore::Bind(const cluster::ClusterRecord& record, const std::string& node) {
  const absl::MutexLock lock(&mutex_);
  bound_ = record;
  node_ = node;
}

std::string MetadataStore::cluster_id() const {
  const absl::MutexLock lock(&mutex_);
  return bound_.id();
}

absl::Status MetadataStore::Validate(const Members& members, bool behind) {
  if (members.cluster.format_version() > kFormatVersion) {
    return Error(Code::kUnimplemented, "the cluster has format version ",
                 members.cluster.format_version(), "; use a newer ckptd");
  }
  if (node_.empty() || !fenced_.ok()) return fenced_;
  const char* fault = nullptr;
  if (members.Find(node_) == nullptr) fault = "this node has been forgotten";
  if (behind || members.stale) fault = "etcd has gone back in time";
  if (members.cluster.id() != bound_.id() || members.cluster.epoch() != bound_.epoch()) {
    fault = "etcd has lost the records that this node knew";
  }
  if (fault == nullptr) return absl::OkStatus();
  fenced_ = Error(Code::kUnavailable, fault, "; it serves and deletes nothing until it restarts");
  Log(Level::kError, fenced_.message());
  return fenced_;
}

absl::StatusOr<etcd::Outcome> MetadataStore::ReadWithMembers(etcd::Transaction transaction,
                                                             ClusterView& view) {
  int64_t least_revision = 0;
  int64_t least_changes = 0;
  {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(fenced_);
    if (node_.empty() && transaction.ByteSizeLong() > 0) {
      return absl::UnavailableError("the node has not joined its cluster yet");
    }
    least_revision = members_revision_;
    least_changes = changes_;
  }
  *transaction.add_then()->mutable_get() = KeysUnder(prefix_ + kMembersKeys);
  *transaction.add_otherwise() = *transaction.then().rbegin();
  ASSIGN_OR_RETURN(etcd::Outcome outcome, etcd_.Read(std::move(transaction)));
  etcd::Entries& entries = *outcome.mutable_results()->rbegin()->mutable_got();
  int64_t changes = 0;
  auto& all = *entries.mutable_entries();
  if (const auto counter = std::ranges::find(all, prefix_ + kChangesKey, &etcd::Entry::key);
      counter != all.end()) {
    changes = counter->version();
    all.erase(counter);  // Or the members would never be the same twice.
  }
  ASSIGN_OR_RETURN(Members members, ParseMembers(prefix_, entries));
  std::string bytes = entries.SerializeAsString();
  outcome.mutable_results()->RemoveLast();
  view.revision = outcome.header().revision();

  const bool behind = view.revision < least_revision || changes < least_changes;
  if (behind && members.cluster.id() == cluster_id() &&
      members.cluster.epoch() == CachedMembers()->cluster.epoch()) {
    MarkStale();
  }

  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(Validate(members, behind));
  changes_ = std::max(changes_, changes);
  last_read_ = SteadyNow();
  const bool same = bytes == members_bytes_;
  view.members = same ? members_ : std::make_shared<const Members>(std::move(members));
  if (view.revision >= members_revision_) {
    members_ = view.members;
    members_bytes_ = std::move(bytes);
    members_revision_ = view.revision;
  }
  return outcome;
}

absl::StatusOr<ClusterView> MetadataStore::ReadMembers() {
  ClusterView view;
  RETURN_IF_ERROR(ReadWithMembers({}, view).status());
  return view;
}

absl::StatusOr<RunView> MetadataStore::Read(const std::string& run) {
  const std::string key = RunKey(run);
  std::shared_ptr<const RunState> state = Cached(run).run;
  const std::string head = prefix_ + kHeadKeys + key;
  etcd::Transaction transaction;
  RequireUnchanged(head, state->revision, transaction);
  transaction.add_otherwise()->mutable_get()->set_key(head);
  *transaction.add_otherwise()->mutable_get() = KeysUnder(RunPrefix(prefix_, key));
  ClusterView view;
  ASSIGN_OR_RETURN(const etcd::Outcome outcome, ReadWithMembers(std::move(transaction), view));
  if (!outcome.held()) {
    ASSIGN_OR_RETURN(RunState read, ParseRun(RunPrefix(prefix_, key), outcome.results(1).got()));
    read.run = run;
    for (const etcd::Entry& entry : outcome.results(0).got().entries()) {
      read.revision = entry.modified();
    }
    state = std::make_shared<const RunState>(std::move(read));
  }
  Remember(key, state, view.revision);
  return RunView{view.members, state};
}

void MetadataStore::Remember(const std::string& key, std::shared_ptr<const RunState> run,
                             int64_t revision) {
  const absl::MutexLock lock(&mutex_);
  const auto found = runs_.find(key);
  const bool news = found == runs_.end() ? !run->empty() && revision >= runs_revision_
                                         : revision > found->second.revision;
  if (news) runs_[key] = {std::move(run), revision};
}

absl::StatusOr<ClusterView> MetadataStore::ReadAll() {
  ASSIGN_OR_RETURN(ClusterView view, ReadMembers());
  if (ClusterView cached = CachedAll(); cached.revision >= view.revision) return cached;

  etcd::Transaction transaction;
  *transaction.add_then()->mutable_get() = KeysUnder(prefix_ + kHeadKeys);
  ASSIGN_OR_RETURN(const etcd::Outcome outcome, ReadWithMembers(std::move(transaction), view));
  std::set<std::string> keys;
  for (const etcd::Entry& entry : outcome.results(0).got().entries()) {
    cluster::Head head;
    RETURN_IF_ERROR(ParseEntry(entry, head));
    keys.insert(RunKey(head.run()));
    if (Cached(head.run()).run->revision < entry.modified()) {
      RETURN_IF_ERROR(Read(head.run()).status());
    }
  }
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(runs_, [&](const auto& at) {
      return at.second.revision <= view.revision && !keys.contains(at.first);
    });
    runs_revision_ = std::max(runs_revision_, view.revision);
  }
  return CachedAll();
}

std::shared_ptr<const Members> MetadataStore::CachedMembers() const {
  const absl::MutexLock lock(&mutex_);
  return members_;
}

RunView MetadataStore::Cached(const std::string& run) const {
  const std::string key = RunKey(run);
  const absl::MutexLock lock(&mutex_);
  const auto found = runs_.find(key);
  return {members_,
          found != runs_.end() ? found->second.run : std::make_shared<RunState>(RunState{run})};
}

ClusterView MetadataStore::CachedAll() const {
  const absl::MutexLock lock(&mutex_);
  ClusterView view{runs_revision_, members_};
  for (const auto& [key, seen] : runs_) view.runs.emplace_hint(view.runs.end(), key, seen.run);
  return view;
}

absl::Duration MetadataStore::silent_for() const {
  const absl::MutexLock lock(&mutex_);
  return SteadyNow() - last_read_;
}

int64_t MetadataStore::changes() const {
  const absl::MutexLock lock(&mutex_);
  return changes_;
}

etcd::Transaction MetadataStore::NewChange(int64_t revision) const {
  etcd::Transaction transaction;
  RequireUnchanged(prefix_ + kClusterKey, revision, transaction);
  *transaction.add_then() = PutOf(prefix_ + kChangesKey, cluster::Done());
  return transaction;
}

void MetadataStore::MarkStale() {
  etcd::Transaction transaction;
  *transaction.add_then() = PutOf(prefix_ + kStaleKey, cluster::Done());
  etcd_.Write(transaction).IgnoreError();
}

absl::Status MetadataStore::Update(const std::string& run, const Change& change, bool charges) {
  return UntilWritten([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const RunView before, Read(run));
    RunState after = *before.run;
    RETURN_IF_ERROR(change(after, *before.members));
    return Write(before, std::move(after), charges);
  });
}

absl::StatusOr<bool> MetadataStore::Write(const RunView& before, RunState after, bool charges) {
  const std::string key = RunKey(after.run);
  const std::string head_key = prefix_ + kHeadKeys + key;
  cluster::Head head;
  head.set_run(after.run);
  const std::vector<etcd::Operation> changes =
      ChangesOf(RunPrefix(prefix_, key), *before.run, after);
  int64_t revision = before.run->revision;
  for (auto next = changes.begin(); next != changes.end();) {
    etcd::Transaction transaction = NewChange(before.members->revision);
    RequireUnchanged(head_key, revision, transaction);
    if (charges && next == changes.begin()) {
      RequireUnchanged(prefix_ + kChargedKey, before.members->charged_revision, transaction);
      *transaction.add_then() = PutOf(prefix_ + kChargedKey, head);
    }
    for (size_t bytes = 0; next != changes.end() && bytes < kMiB / 2 &&
                           transaction.then_size() + 1 < Etcd::kMaxOperations;
         ++next) {
      bytes += (*transaction.add_then() = *next).ByteSizeLong();
    }
    const bool gone = next == changes.end() && after.empty();
    *transaction.add_then() = gone ? RemovalOf(head_key) : PutOf(head_key, head);
    ASSIGN_OR_RETURN(const etcd::Outcome outcome, etcd_.Write(transaction));
    if (!outcome.held()) return false;
    revision = outcome.header().revision();
  }
  if (changes.empty()) return true;
  after.revision = after.empty() ? 0 : revision;
  Remember(key, std::make_shared<const RunState>(std::move(after)), revision);
  return true;
}

absl::Status MetadataStore::Amend(const std::function<absl::Status(Members& members)>& change) {
  return UntilWritten([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const ClusterView before, ReadMembers());
    Members after = *before.members;
    RETURN_IF_ERROR(change(after));
    etcd::Transaction transaction = NewChange(after.revision);
    for (etcd::Operation& one : ChangesOf(prefix_, *before.members, after)) {
      *transaction.add_then() = std::move(one);
    }
    if (transaction.then_size() == 1) return true;
    ASSIGN_OR_RETURN(const etcd::Outcome outcome, etcd_.Write(transaction));
    return outcome.held();
  });
}

absl::Status MetadataStore::Announce(const std::string& node, const cluster::Presence& presence,
                                     int64_t lease) {
  RETURN_IF_ERROR(ReadMembers().status());
  etcd::Transaction transaction;
  (*transaction.add_then() = PutOf(prefix_ + kPresenceKeys + node, presence))
      .mutable_put()
      ->set_lease(lease);
  RETURN_IF_ERROR(UnknownAsUnavailable(etcd_.Write(transaction).status()));
  return ReadMembers().status();
}

}  // namespace ckptd::server
