#include "server/cluster/repair/repairer.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/log.h"
#include "common/text.h"
#include "server/cluster/repair/stripe_fetch.h"

namespace ckptd::server {

Shortage Repairer::ShortageIn(const RunState& run, const std::string& stripe,
                              const Members& members) const {
  return ShortageOf(run, stripe, members, [&](const std::string& node) {
    return !down_since_.contains(node) ||
           SteadyNow() - down_since_.at(node) < site_.options.repair_delay;
  });
}

bool Repairer::IsMine(const RunState& run, const std::string& stripe,
                      const Members& members) const {
  if (!members.Keeps(site_.id()) || !members.CheckReady().ok()) return false;
  if (const Copy* own = run.CopyOn(stripe, site_.id())) return own->state() == kLacking;
  const Shortage shortage = ShortageIn(run, stripe, members);
  if (shortage.missing == 0 || !site_.shelf.ailment().empty()) return false;
  const int64_t place =
      std::ranges::find(shortage.candidates, site_.id()) - shortage.candidates.begin();
  const absl::Duration patience = std::max(site_.options.repair_delay, site_.options.node_timeout);
  return SteadyNow() - waits_.at(stripe).since >= patience * (place + 1 - shortage.missing);
}

void Repairer::Pass() {
  const ClusterView view = site_.ledger.CachedAll();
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
      const std::vector<Copy> copies = run->CopiesOf(stripe);
      const uint32_t kept = std::ranges::count_if(copies, [&](const Copy& copy) {
        return copy.state() == kGood && members.Keeps(copy.node());
      });
      if (kept >= members.cluster.replicas() || std::ranges::all_of(users, [&](const auto* user) {
            return user->removed() || run->IsWithheld(*user);
          })) {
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
  for (const auto& [copies, stripe, run] : work) {
    if (site_.stop.HasBeenNotified()) return;
    const absl::Status status = Repair(run, stripe);
    if (status.ok() || absl::IsCancelled(status)) continue;
    Wait& wait = waits_[stripe];
    const absl::Duration longest =
        absl::IsUnavailable(status) ? site_.options.node_timeout : absl::Hours(1);
    wait.pause = std::min(2 * wait.pause + absl::Seconds(1), longest);
    wait.next_try = SteadyNow() + wait.pause;
    Log(Level::kWarning, "cannot copy the stripe ", stripe, " of ", run,
        " yet: ", status.message());
  }
}

absl::Status Repairer::Repair(const std::string& run, const std::string& stripe) {
  const Shelf::Mark mark = site_.shelf.TryMark(stripe);
  if (mark == nullptr) return absl::CancelledError();
  ASSIGN_OR_RETURN(const uint64_t free, site_.packs.TotalFreeBytes());
  RunState claimed;
  RETURN_IF_ERROR(
      UnknownAsUnavailable(site_.ledger.Update(run, [&](RunState& state, const Members& members) {
        const std::map<std::string, uint64_t> bytes = state.StripeBytes();
        if (!bytes.contains(stripe) || !IsMine(state, stripe, members))
          return absl::CancelledError();
        if (state.CopyOn(stripe, site_.id()) == nullptr && bytes.at(stripe) > free) {
          return Error(Code::kResourceExhausted, "it has ", FormatBytes(bytes.at(stripe)), ", and ",
                       FormatBytes(free), " is free here");
        }
        state.ClaimCopy(stripe, site_.id());
        claimed = state;
        return absl::OkStatus();
      })));

  uint64_t total = 0;
  absl::Status status = FetchStripe(site_, manifests_, claimed, stripe, [&](uint64_t bytes) {
    total += bytes;
    return Pay(run, stripe, bytes);
  });
  const bool stalled = absl::IsResourceExhausted(status) || absl::IsInternal(status) ||
                       !site_.shelf.ailment().empty();
  status.Update(UnknownAsUnavailable(site_.ledger.Update(run, [&](RunState& state, const Members&) {
    const Copy* own = state.CopyOn(stripe, site_.id());
    if (own == nullptr || own->state() != kLacking) return absl::CancelledError();
    Copy& copy = state.ClaimCopy(stripe, site_.id());
    copy.set_state(status.ok() ? kGood : kLacking);
    copy.set_stalled(!status.ok() && stalled);
    return absl::OkStatus();
  })));
  if (status.ok())
    Log(Level::kInfo, "copied ", FormatBytes(total), " of the stripe ", stripe, " of ", run);
  return status;
}

absl::Status Repairer::Pay(const std::string& run, const std::string& stripe, uint64_t bytes) {
  // A little is made up for, so that small pieces need not sleep one by one.
  constexpr absl::Duration kSlack = absl::Milliseconds(20);
  paid_until_ = std::max(paid_until_, SteadyNow() - kSlack) +
                absl::Seconds(1) * bytes / site_.options.repair_bytes_per_second;
  if (!site_.Pause(paid_until_ - SteadyNow() - kSlack)) return absl::CancelledError();
  const RunView view = site_.ledger.Cached(run);
  const Copy* own = view.run->CopyOn(stripe, site_.id());
  return own != nullptr && own->state() == kLacking ? absl::OkStatus() : absl::CancelledError();
}

}  // namespace ckptd::server
