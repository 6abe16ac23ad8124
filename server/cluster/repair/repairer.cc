#include "server/cluster/repair/repairer.h"

#include <algorithm>
#include <atomic>
#include <tuple>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/log.h"
#include "common/parallel.h"
#include "common/text.h"
#include "server/cluster/metadata/returns.h"

namespace ckptd::server {

Shortage Repairer::ShortageIn(const RunState& run, const std::string& stripe,
                              const Members& members) const {
  return ShortageOf(run, stripe, members, [&](const std::string& node) {
    return !down_since_.contains(node) ||
           SteadyNow() - down_since_.at(node) < context_.options.repair_delay;
  });
}

bool Repairer::IsMine(const RunState& run, const std::string& stripe,
                      const Members& members) const {
  if (!members.Keeps(context_.id()) || !members.CheckReady().ok()) return false;
  if (const Copy* own = run.CopyOn(stripe, context_.id()))
    return own->state() == kLacking && !IsFetchedByAnother(run, stripe, members, context_.id());
  const Shortage shortage = ShortageIn(run, stripe, members);
  if (shortage.missing == 0 || !context_.local_stripes.disk_failure().empty()) return false;
  const int64_t place =
      std::ranges::find(shortage.candidates, context_.id()) - shortage.candidates.begin();
  if (place == std::ssize(shortage.candidates)) return false;
  const absl::Duration limits =
      std::max(context_.options.repair_delay, context_.options.node_timeout);
  return SteadyNow() - waits_.at(stripe).since >= limits * (place + 1 - shortage.missing);
}

void Repairer::Pass() {
  const ClusterView view = context_.metadata.CachedAll();
  const Members& members = *view.members;
  const absl::Time now = SteadyNow();
  for (const auto& [id, member] : members.nodes) {
    if (member.presence) down_since_.erase(id);
    if (!member.presence) down_since_.try_emplace(id, now);
  }
  const bool changed = std::exchange(members_, view.members) != view.members;

  std::map<std::string, RunView> healthy = std::exchange(healthy_, {});
  std::map<std::string, Wait> waits = std::exchange(waits_, {});
  std::vector<std::tuple<uint32_t, std::string, std::string>> work;
  for (const auto& [key, run] : view.runs) {
    const RunView seen{view.members, run};
    bool well = true;
    for (const auto& [stripe, users] :
         healthy[key] == seen ? RunState::Users() : run->UsersOfStripes()) {
      const bool returns = std::ranges::any_of(users, &cluster::CheckpointRecord::only_archived);
      if (returns != (task_ == Task::kReturns) || IsWellPlaced(*run, stripe, members) ||
          std::ranges::all_of(
              users, [&](const auto* user) { return user->removed() || run->IsWithheld(*user); })) {
        continue;
      }
      well = false;
      Wait& wait = waits_[stripe] = waits.contains(stripe) ? waits[stripe] : Wait{now};
      if (ShortageIn(*run, stripe, members).missing == 0) wait.since = now;
      if (changed) wait.next_try = now;
      if (wait.next_try <= now && IsMine(*run, stripe, members)) {
        work.emplace_back(run->GoodCopies(stripe, &members), stripe, run->run);
      }
    }
    if (well) healthy_[key] = seen;
  }

  std::ranges::sort(work);
  SeveralAtOnce(work.size(), kRepairTransfers, [&](size_t index) {
    if (context_.stop.HasBeenNotified()) return absl::CancelledError();
    const auto& [copies, stripe, run] = work[index];
    const absl::Status status = Repair(run, stripe);
    if (status.ok() || absl::IsCancelled(status)) return absl::OkStatus();
    Wait& wait = waits_.at(stripe);  // Which no other thread touches.
    const absl::Duration longest =
        absl::IsUnavailable(status) ? context_.options.node_timeout : absl::Hours(1);
    wait.pause = std::min(2 * wait.pause + absl::Seconds(1), longest);
    wait.next_try = SteadyNow() + wait.pause;
    Log(Level::kWarning, "cannot copy the stripe ", stripe, " of ", run,
        " yet: ", status.message());
    return absl::OkStatus();
  }).IgnoreError();
}

absl::StatusOr<RunView> Repairer::Claim(const std::string& run, const std::string& stripe) {
  ASSIGN_OR_RETURN(const uint64_t free, context_.packs.volumes().TotalFreeBytes());
  RunView claimed;
  RETURN_IF_ERROR(UnknownAsUnavailable(
      context_.metadata.Update(run, [&](RunState& state, const Members& members) {
        const std::map<std::string, uint64_t> bytes = state.StripeBytes();
        if (!bytes.contains(stripe) || !IsMine(state, stripe, members))
          return absl::CancelledError();
        if (state.CopyOn(stripe, context_.id()) == nullptr && bytes.at(stripe) > free) {
          return Error(Code::kResourceExhausted, "it has ", FormatBytes(bytes.at(stripe)), ", and ",
                       FormatBytes(free), " is free here");
        }
        state.ClaimCopy(stripe, context_.id());
        claimed = {std::make_shared<Members>(members), std::make_shared<RunState>(state)};
        return absl::OkStatus();
      })));
  if (IsFetchedByAnother(*claimed.run, stripe, *claimed.members, context_.id()))
    return absl::CancelledError();
  return claimed;
}

absl::Status Repairer::ChangeOwnCopy(const std::string& run, const std::string& stripe,
                                     const std::function<void(Copy&)>& change) {
  return UnknownAsUnavailable(context_.metadata.Update(run, [&](RunState& state, const Members&) {
    const Copy* own = state.CopyOn(stripe, context_.id());
    if (own == nullptr || own->state() != kLacking) return absl::CancelledError();
    change(state.ClaimCopy(stripe, context_.id()));
    MarkUnchecked(state);
    return absl::OkStatus();
  }));
}

absl::Status Repairer::Repair(const std::string& run, const std::string& stripe) {
  const LocalStripes::StripeLock stripe_lock = context_.local_stripes.TryLock(stripe);
  if (stripe_lock == nullptr) return absl::CancelledError();
  absl::StatusOr<RunView> claimed;
  RETURN_IF_ERROR(
      context_.packs.WithDiskRoom([&] { return (claimed = Claim(run, stripe)).status(); }));
  const RunState& state = *claimed->run;
  const bool from_archive =
      context_.archive != nullptr && ComesFromArchive(state, stripe, *claimed->members);

  std::atomic<uint64_t> total = 0;
  std::atomic<bool> has_failed = !state.CopyOn(stripe, context_.id())->failure().empty();
  const Fetched fetched = [&](uint64_t bytes) {
    total += bytes;
    if (bytes > 0 && has_failed.exchange(false))
      RETURN_IF_ERROR(ChangeOwnCopy(run, stripe, &Copy::clear_failure));
    return Throttle(run, stripe, bytes);
  };
  absl::Status status =
      FetchStripe(context_, manifests_, state, stripe, from_archive, transfers_, fetched);
  const bool stalled = absl::IsResourceExhausted(status) || absl::IsInternal(status) ||
                       !context_.local_stripes.disk_failure().empty();
  const absl::Status failure =
      from_archive && !absl::IsCancelled(status) ? status : absl::OkStatus();
  status.Update(ChangeOwnCopy(run, stripe, [&](Copy& copy) {
    copy.set_state(status.ok() ? kGood : kLacking);
    copy.clear_away();
    copy.set_stalled(!status.ok() && stalled);
    copy.set_failure(std::string(failure.message().substr(0, kKiB)));
    copy.set_failure_code(static_cast<int>(failure.code()));
    if (status.ok()) copy.set_checked_for(LatestReturn(state.UsersOfStripes()[stripe]));
  }));
  if (status.ok())
    Log(Level::kInfo, "copied ", FormatBytes(total), " of the stripe ", stripe, " of ", run);
  return status;
}

absl::Status Repairer::Throttle(const std::string& run, const std::string& stripe, uint64_t bytes) {
  // A little is made up for, so that small pieces need not sleep one by one.
  constexpr absl::Duration kSlack = absl::Milliseconds(20);
  absl::ReleasableMutexLock lock(&mutex_);
  const absl::Time until = throttled_until_ =
      std::max(throttled_until_, SteadyNow() - kSlack) +
      absl::Seconds(1) * bytes / context_.options.repair_bytes_per_second;
  lock.Release();
  if (!context_.Pause(until - SteadyNow() - kSlack)) return absl::CancelledError();
  const RunView view = context_.metadata.Cached(run);
  const Copy* own = view.run->CopyOn(stripe, context_.id());
  return own != nullptr && own->state() == kLacking ? absl::OkStatus() : absl::CancelledError();
}

}  // namespace ckptd::server
