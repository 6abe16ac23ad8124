#include "client/rdma/rail_finder.h"

#include <algorithm>
#include <tuple>

#include "client/rdma/rail_memory.h"
#include "client/rdma/rail_probes.h"
#include "common/clock.h"

namespace ckptd::client {
namespace {

constexpr absl::Duration kLongestSilence = absl::Milliseconds(2500);
// The spares are probed only once the best rails are late, to spare a busy server.
constexpr absl::Duration kHeadStart = absl::Milliseconds(250);
constexpr size_t kMostGivenUp = 6;
constexpr size_t kMostReasons = 4;

void KeepProbing(const std::vector<Rail>& rails, const Event& stop) {
  const absl::StatusOr<std::unique_ptr<RailProbes>> probes = RailProbes::Create(rails);
  for (bool silent = probes.ok(); silent;) {
    silent = false;
    for (size_t index = 0; index < rails.size(); ++index) {
      (*probes)->Send(index);
      const std::optional<absl::Status>& outcome = (*probes)->outcome(index);
      if (outcome && outcome->ok()) RailMemory::OfThisProcess().NoteAnswer(rails[index]);
      silent = silent || !outcome;
    }
    if (silent && !(*probes)->Advance({kCheckInterval, &stop}).ok()) return;
  }
}

// For the rails before the last that is in use, or for all if none is.
std::vector<std::string> ReasonsAgainst(const std::vector<Rail>& rails,
                                        const std::vector<absl::Status>& failures,
                                        const std::vector<size_t>& chosen) {
  std::vector<std::string> reasons;
  for (size_t index = 0; index < rails.size(); ++index) {
    // With one rail fewer than it could have had, the failed one may come after all the others.
    const bool as_good =
        chosen.empty() || index < chosen.back() ||
        (CheckRail(rails[index]).ok() && rails[index].routed() == rails[chosen[0]].routed() &&
         rails[index].distance == rails[chosen[0]].distance);
    if (as_good && !failures[index].ok())
      reasons.push_back(
          absl::StrCat("rdma ", rails[index].Name(), ": ", failures[index].message()));
  }
  if (reasons.size() > kMostReasons + 1) {
    reasons[kMostReasons] =
        absl::StrCat("rdma also failed on ", reasons.size() - kMostReasons, " more rails");
    reasons.resize(kMostReasons + 1);
  }
  return reasons;
}

}  // namespace

void RailFinder::GiveUp(const Rail& rail, const absl::Status& why, bool lasting) {
  given_up_[rail.Name()] = why;
  if (lasting) RailMemory::OfThisProcess().NoteBroken(rail, why);
}

absl::Status RailFinder::Breakage(const Rail& rail) const {
  if (const auto found = given_up_.find(rail.Name()); found != given_up_.end())
    return found->second;
  return last_resort_ ? absl::OkStatus() : RailMemory::OfThisProcess().breakage(rail);
}

void RailFinder::AvoidBrokenNics(std::vector<Rail>& rails) const {
  std::set<std::string> broken;
  std::set<std::string> near;
  std::set<std::string> far;
  for (const Rail& rail : rails) {
    if (Breakage(rail).ok()) continue;
    broken.insert(rail.Name());
    near.insert(rail.nic.name());
    far.insert(rail.FarNic());
  }
  if (broken.empty()) return;
  if (std::min(near.size(), far.size()) > 1 || broken.size() >= kMostGivenUp) {
    std::erase_if(rails, [&](const Rail& rail) {
      return !working_.contains(rail.Name()) && !broken.contains(rail.Name());
    });
  }
  // The broken ones are passed over, and stand first so that the report names them.
  std::ranges::stable_sort(rails, {}, [&](const Rail& rail) {
    return std::tuple(!broken.contains(rail.Name()), !working_.contains(rail.Name()),
                      near.count(rail.nic.name()) + far.count(rail.FarNic()));
  });
}

absl::StatusOr<RailFinder::Found> RailFinder::Find(const WaitLimits& limits,
                                                   const CancelCheck& cancel_check) {
  ASSIGN_OR_RETURN(const std::vector<RdmaPort> nics, FindRdmaPorts(devices_));
  std::vector<Rail> rails = RankRails(nics, endpoints_, gpu_, turn_);
  if (rails.empty())
    return absl::UnavailableError("one end has only IPv4, and the other only IPv6");
  AvoidBrokenNics(rails);

  RailMemory& memory = RailMemory::OfThisProcess();
  std::vector<absl::Status> failures(rails.size());
  std::ranges::transform(rails, failures.begin(), [&](const Rail& rail) {
    absl::Status failure = CheckRail(rail);
    failure.Update(Breakage(rail));
    failure.Update(memory.silence(rail));
    return failure;
  });
  ASSIGN_OR_RETURN(
      std::vector<size_t> chosen,
      Probe(rails, failures, {std::min(kLongestSilence, limits.timeout / 4), limits.cancel},
            cancel_check));
  if (chosen.empty() && last_resort_ && given_up_.empty()) {
    std::ranges::transform(rails, failures.begin(), CheckRail);
    ASSIGN_OR_RETURN(chosen,
                     Probe(rails, failures, {limits.timeout / 3, limits.cancel}, cancel_check));
  }

  Found found{.reasons = ReasonsAgainst(rails, failures, chosen),
              .has_spares = std::ranges::count_if(failures, &absl::Status::ok) > 1};
  for (const size_t index : chosen) found.rails.push_back(rails[index]);
  std::erase_if(rails, [&](const Rail& rail) { return !memory.TakeRetry(rail); });
  if (!rails.empty()) RetryInBackground(std::move(rails));
  return found;
}

absl::StatusOr<std::vector<size_t>> RailFinder::Probe(const std::vector<Rail>& rails,
                                                      std::vector<absl::Status>& failures,
                                                      const WaitLimits& limits,
                                                      const CancelCheck& cancel_check) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<RailProbes> probes, RailProbes::Create(rails));
  RailMemory& memory = RailMemory::OfThisProcess();
  const auto usable = [&](size_t index) { return failures[index].ok(); };
  const auto answered = [&](size_t index) { return probes->outcome(index).has_value(); };
  const auto at_manager = [&](size_t index) { return probes->AwaitsSubnetManager(index); };
  absl::Duration waited;
  absl::Time now = SteadyNow();
  absl::Time check_at = now + kCheckInterval;
  while (true) {
    for (size_t index = 0; index < rails.size(); ++index) {
      if (!usable(index)) continue;
      if (answered(index)) {
        failures[index] = *probes->outcome(index);
        memory.NoteAnswer(rails[index]);
      } else if (waited >= limits.timeout) {
        failures[index] = Silence(limits);
        if (probes->sent(index)) memory.NoteSilence(rails[index], failures[index]);
      }
    }
    std::vector<size_t> chosen = StripeOver(rails, usable, gpu_);
    if (std::ranges::all_of(chosen, answered)) return chosen;
    const bool late = waited >= std::min(kHeadStart, limits.timeout / 4);
    if (cancel_check && SteadyNow() >= check_at) {
      RETURN_IF_ERROR(cancel_check());
      check_at = SteadyNow() + kCheckInterval;
    }
    for (size_t index = 0; index < rails.size(); ++index) {
      if (usable(index) && (late || std::ranges::count(chosen, index) > 0)) probes->Send(index);
    }
    // A probe that could not even be sent has its outcome already.
    const absl::Duration wait = std::ranges::all_of(chosen, answered)
                                    ? absl::ZeroDuration()
                                    : std::min(kCheckInterval, limits.timeout / 8);
    // A slow subnet manager says nothing about the rail, and more queries would only slow it more.
    const bool counts = std::ranges::none_of(chosen, at_manager);

    RETURN_IF_ERROR(probes->Advance({wait, limits.cancel}));
    const absl::Time before = std::exchange(now, SteadyNow());
    if (counts) waited += now - before;
  }
}

void RailFinder::RetryInBackground(std::vector<Rail> rails) {
  StopRetrying();
  absl::StatusOr<std::unique_ptr<Event>> stop = Event::Create();
  if (!stop.ok()) return;
  stop_ = *std::move(stop);
  retrying_ = std::jthread([this, rails = std::move(rails)] { KeepProbing(rails, *stop_); });
}

void RailFinder::StopRetrying() {
  if (!retrying_.joinable()) return;
  stop_->Set();
  retrying_.join();
}

}  // namespace ckptd::client
