#include "client/process/tree.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/control/folder.h"
#include "client/process/members.h"
#include "client/process/proc_files.h"
#include "common/clock.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

using process::Request;

// `ckpt` may have been started by the tree itself.
std::vector<pid_t> OthersInTree(pid_t root) {
  std::vector<pid_t> tree = TreeOf(root);
  std::erase(tree, getpid());
  return tree;
}

// One that is starting CUDA is known to the driver first.
bool BecomesMember(pid_t pid) {
  for (int tries = 0; tries < 20 && !IsMember(pid); ++tries) absl::SleepFor(kCheckInterval);
  return IsMember(pid);
}

absl::Duration PatienceFor(absl::Duration lock_timeout, const SuspendOptions& options) {
  return lock_timeout + 2 * options.run.timeout;
}

std::vector<pid_t> PidsOf(Members members) {
  std::vector<pid_t> pids;
  for (const Member& member : members) pids.push_back(member.process().pid());
  return pids;
}

const process::Saved& LastSaved(const Member& member) { return *member.reply().saved().rbegin(); }

// They are only bases for the next save, or are left from suspends that failed.
void RemoveSpent(const std::vector<KnownCheckpoint>& known, const SuspendStore& store) {
  for (const KnownCheckpoint& one : known) {
    if (one.has_released_memory) continue;
    if (!one.others_need_it) store.Unpin(one.id);
    store.RemoveUnlessPinned(one.id);
  }
}

class Suspension {
 public:
  Suspension(pid_t root, const SuspendStore& store, Request with_store, absl::Duration lock_timeout,
             const SuspendOptions& options)
      : root_(root),
        store_(store),
        with_store_(std::move(with_store)),
        lock_timeout_(lock_timeout),
        options_(options) {}

  absl::StatusOr<TreeReport> Run(const Url& url) {
    absl::Status status = StopAll();
    if (status.ok()) status = SaveAll(url.step);
    if (status.ok()) status = ReleaseAll();
    if (!status.ok()) return Undo(status);
    result_.pids = PidsOf(members_);
    AskAll(members_, Request::END).IgnoreError();
    return result_;
  }

 private:
  absl::Status Admit(pid_t pid) {
    if (!IsMember(pid)) {
      if (!UsesCuda(pid)) return absl::OkStatus();
      if (!BecomesMember(pid)) {
        return Error(Code::kFailedPrecondition, "process ", pid,
                     " uses CUDA without the library of `ckpt run`; its LD_PRELOAD was changed");
      }
    }
    ASSIGN_OR_RETURN(
        std::optional<Member> found,
        Member::Connect(pid, preload::Ask::kSuspend, PatienceFor(lock_timeout_, options_)));
    if (!found && pid != root_) return absl::OkStatus();
    if (!found) {
      unchanged_ = "nothing was changed";
      return Error(Code::kInternal, Describe(pid, Fate::kEnded));
    }
    const std::string name = found->process().name();
    if (found->reply().released()) {
      const std::string url = LastSaved(*found).url();
      found->Ask(Request::END).IgnoreError();
      unchanged_ = "nothing was changed";
      return Error(Code::kAlreadyExists, name, " is already suspended, to ", url);
    }
    const Member& member = members_.emplace_back(*std::move(found));
    if (const absl::Status running = member.process().Expect(CudaProcess::State::kRunning);
        !running.ok()) {
      unchanged_ = "nothing was changed";
      return running;
    }
    if (!member.reply().obstacle().empty()) {
      return Error(Code::kFailedPrecondition, name,
                   " cannot be suspended: ", member.reply().obstacle());
    }
    if (const std::string& why = member.reply().why_left_to_driver(); !why.empty())
      result_.notes.push_back(
          absl::StrCat("the driver keeps the memory of ", name, ", since ", why));
    return absl::OkStatus();
  }

  // Others may start CUDA meanwhile.
  absl::Status StopAll() {
    Request stop;
    stop.set_kind(Request::STOP);
    stop.set_timeout_ms(absl::ToInt64Milliseconds(lock_timeout_));
    for (size_t stopped = 0;; stopped = members_.size()) {
      const std::vector<pid_t> known = PidsOf(members_);
      for (const pid_t pid : OthersInTree(root_)) {
        if (std::ranges::count(known, pid) == 0) RETURN_IF_ERROR(Admit(pid));
      }
      if (members_.empty()) return Error(Code::kInternal, "process ", root_, " does not use CUDA");
      if (members_.size() == stopped) return absl::OkStatus();
      RETURN_IF_ERROR(AskAll(std::span(members_).subspan(stopped), stop));
    }
  }

  absl::Status SaveAll(std::optional<int64_t> given) {
    with_store_.set_kind(Request::SAVE);
    absl::Status saved;
    do {  // A replica that shares the run may take the next step first.
      ASSIGN_OR_RETURN(const int64_t step, given ? *given : store_.NextStep());
      if (step == result_.url.step) break;
      result_.url = store_.UrlAt(step);
      with_store_.set_url(result_.url.ToString());
      with_store_.set_attempt(Id::Random().Bytes());
      saved = AskAll(members_, with_store_, options_.progress);
    } while (absl::IsAlreadyExists(saved));
    if (given && absl::IsAlreadyExists(saved)) {  // The server's advice suits no replica.
      return Error(Code::kAlreadyExists, result_.url.ToString(),
                   " is taken; give another step, or none");
    }
    RETURN_IF_ERROR(saved);
    result_.report = SumOfReports(members_);
    result_.report.step = result_.url.step.value_or(0);
    result_.report.id = LastSaved(members_[0]).id();
    RETURN_IF_ERROR(store_.Pin(result_.report));
    return Consult(options_.progress);
  }

  absl::Status ReleaseAll() {
    released_ = true;
    RETURN_IF_ERROR(AskAll(members_, Request::RELEASE));
    const std::jthread tidying(RemoveSpent, KnownCheckpoints(members_), std::cref(store_));
    if (AskAll(members_, Request::MEASURE).ok()) result_.report.bytes_outside = BytesLeft();
    const absl::Time start = SteadyNow();
    for (const Member& member : members_)
      RETURN_IF_ERROR(member.process().LeaveGpus(lock_timeout_));
    result_.in_driver = SteadyNow() - start;
    return absl::OkStatus();
  }

  uint64_t BytesLeft() const {
    uint64_t left = 0;
    std::map<std::string, uint64_t> of_all;
    for (const Member& member : members_) {
      for (const auto& [uuid, bytes] : member.reply().own_bytes()) left += bytes;
      of_all.insert(member.reply().all_bytes().begin(), member.reply().all_bytes().end());
    }
    for (const auto& [uuid, bytes] : of_all) left += bytes;
    return left;
  }

  // Each is let run by itself, so that one that is lost holds no other up.
  absl::Status Undo(const absl::Status& why) {
    with_store_.set_kind(Request::REFILL);
    bool needed = false;
    std::vector<std::string> outcomes;
    for (Member& member : members_) {
      absl::Status runs = released_ ? member.process().ReturnToGpus() : absl::OkStatus();
      if (released_ && runs.ok()) runs = member.Ask(with_store_);
      runs.Update(member.Ask(Request::END));
      const Fate fate = runs.ok() ? Fate::kRuns : member.fate();
      if (fate == Fate::kRuns) continue;
      outcomes.push_back(Describe(member.process().pid(), fate));
      if (fate == Fate::kSuspended) absl::StrAppend(&outcomes.back(), " (", runs.message(), ")");
      needed |= released_ && fate != Fate::kEnded;
    }
    if (!needed && !result_.report.id.empty()) {
      store_.Unpin(result_.report.id);
      if (!released_) store_.RemoveUnlessPinned(result_.report.id);
    }
    if (!unchanged_.empty()) {
      outcomes.push_back(unchanged_);
    } else if (outcomes.empty()) {
      outcomes.push_back(absl::StrCat("process ", root_, " still runs"));
    } else if (outcomes.size() < members_.size()) {
      outcomes.emplace_back("the others still run");
    }
    return Error(why.code(), why.message(), "; ", absl::StrJoin(outcomes, "; "));
  }

  const pid_t root_;
  const SuspendStore& store_;
  Request with_store_;
  const absl::Duration lock_timeout_;
  const SuspendOptions& options_;
  std::vector<Member> members_;
  TreeReport result_;
  std::string unchanged_;  // What to say if some were not running to begin with.
  bool released_ = false;  // Some may have.
};

// Those that have released their memory come first.
absl::StatusOr<std::vector<Member>> MembersToResume(pid_t root, absl::Duration patience) {
  std::vector<Member> members;
  for (const pid_t pid : MembersOf(root)) {
    ASSIGN_OR_RETURN(std::optional<Member> member,
                     Member::Connect(pid, preload::Ask::kResume, patience));
    if (member) members.push_back(*std::move(member));
  }
  std::ranges::stable_partition(members, [](const Member& one) { return one.reply().released(); });
  return members;
}

// Returns the time that the driver took.
absl::StatusOr<absl::Duration> Refill(Members members, const Url& url, absl::Duration lock_timeout,
                                      const SuspendOptions& options) {
  ASSIGN_OR_RETURN(Request refill, StoreRequest(url, options.run));
  refill.set_kind(Request::REFILL);
  refill.set_keep(options.keep);
  absl::Status status;
  const absl::Time start = SteadyNow();
  for (const Member& member : members) {
    if (status.ok()) status = member.process().ReturnToGpus();
  }
  const absl::Duration in_driver = SteadyNow() - start;
  if (status.ok()) status = AskAll(members, refill, options.progress);
  if (status.ok()) return in_driver;
  for (Member& member : members) {
    if (member.answers() && (member.reply().released() || member.Ask(Request::RELEASE).ok()))
      member.process().LeaveGpus(lock_timeout).IgnoreError();
  }
  return status;
}

// `all` includes those that have run since they saved this checkpoint, or another.
absl::StatusOr<TreeReport> ResumeMembers(Members members, Members all,
                                         const std::optional<Url>& given,
                                         absl::Duration lock_timeout,
                                         const SuspendOptions& options) {
  const process::Saved saved = LastSaved(members[0]);
  ASSIGN_OR_RETURN(const Url remembered, ParseUrl(saved.url()));
  const Url& url = given ? *given : remembered;
  ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
  absl::StatusOr<int64_t> step = store.StepOf(saved.id());
  if (absl::IsNotFound(step.status()) || (step.ok() && url.step.value_or(*step) != *step)) {
    if (!given || url.ToString() == saved.url()) {
      return Error(Code::kNotFound, saved.url(),
                   ", which had its memory, is gone; if the store has moved, give its new URL");
    }
    return Error(Code::kNotFound, url.ToString(), " does not have its memory, which was saved as ",
                 saved.url());
  }
  RETURN_IF_ERROR(step.status());
  RETURN_IF_ERROR(Consult(options.progress));
  const std::vector<KnownCheckpoint> known = KnownCheckpoints(all);
  RemoveSpent(known, store);  // In case the suspend died before it had.
  ASSIGN_OR_RETURN(const absl::Duration in_driver, Refill(members, url, lock_timeout, options));
  TreeReport result{SumOfReports(members), store.UrlAt(*step), PidsOf(members), {}, in_driver};
  result.report.step = *step;
  result.report.id = saved.id();
  AskAll(members, Request::END).IgnoreError();  // The end of the connection does as much.
  if (options.keep) return result;
  if (std::ranges::find(known, saved.id(), &KnownCheckpoint::id)->others_need_it) {
    result.notes.push_back(result.url.ToString() +
                           " stays pinned, since it has the memory of other processes too; if "
                           "those have ended, unpin it");
  } else {
    store.Unpin(*step);
  }
  return result;
}

std::string FatesOf(Members members, pid_t root) {
  std::vector<std::string> fates;
  bool all_suspended = true;
  for (const Member& member : members) {
    const Fate fate = member.fate();
    fates.push_back(Describe(member.process().pid(), fate));
    all_suspended &= fate == Fate::kSuspended;
  }
  return all_suspended ? Describe(root, Fate::kSuspended) : absl::StrJoin(fates, "; ");
}

}  // namespace

std::vector<pid_t> MembersOf(pid_t root) {
  std::vector<pid_t> pids = OthersInTree(root);
  std::erase_if(pids, [](pid_t pid) { return !IsMember(pid); });
  return pids;
}

absl::StatusOr<TreeReport> SuspendTree(pid_t root, const Url& url, absl::Duration lock_timeout,
                                       const SuspendOptions& options) {
  const auto unchanged = [](const absl::Status& why) {
    return Error(why.code(), why.message(), "; nothing was changed");
  };
  // Or the process would start the folder's server, and see a child that it does not know.
  Folder folder(url.folder);
  if (!url.folder.empty()) {
    const absl::Status served = folder.Reach(true, options.run.timeout, {}).status();
    if (!served.ok()) return unchanged(served);
  }
  const absl::StatusOr<SuspendStore> store = SuspendStore::Open(url, options);
  if (!store.ok()) return unchanged(store.status());
  absl::StatusOr<Request> request = StoreRequest(url, options.run);
  if (!request.ok()) return unchanged(request.status());
  RETURN_IF_ERROR(Consult(options.progress));
  return Suspension(root, *store, *std::move(request), lock_timeout, options).Run(url);
}

absl::StatusOr<std::optional<TreeReport>> ResumeTree(pid_t root, const std::optional<Url>& url,
                                                     absl::Duration lock_timeout,
                                                     const SuspendOptions& options) {
  ASSIGN_OR_RETURN(std::vector<Member> all,
                   MembersToResume(root, PatienceFor(lock_timeout, options)));
  if (all.empty() || !all[0].reply().released()) return std::nullopt;
  const std::string id = LastSaved(all[0]).id();
  const auto others = std::ranges::stable_partition(
      all, [&](const Member& one) { return one.reply().released() && LastSaved(one).id() == id; });
  const Members members(all.begin(), others.begin());
  if (!others.empty() && others[0].reply().released() && all[0].process().pid() != root) {
    return Error(Code::kFailedPrecondition, all[0].process().name(), " and ",
                 others[0].process().name(),
                 " were suspended apart, and still are; resume each by its own id");
  }
  absl::StatusOr<TreeReport> result = ResumeMembers(members, all, url, lock_timeout, options);
  if (!result.ok()) {
    AskAll(members, Request::END).IgnoreError();
    return Error(result.status().code(), result.status().message(), "; ", FatesOf(members, root));
  }
  for (const Member& other : others) {
    if (other.reply().released())
      result->notes.push_back(other.process().name() + " was suspended apart, and still is");
  }
  return std::optional(*std::move(result));
}

}  // namespace ckptd::client
