#include "server/cluster/metadata/rules.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "server/catalog/retention.h"
#include "server/catalog/steps.h"

namespace ckptd::server {
namespace {

void Trim(cluster::StripeRecord& stripe, const Members& members) {
  const auto keeps = [&](const Copy& copy) {
    return copy.state() == kGood && members.Keeps(copy.node());
  };
  uint32_t wanted = members.cluster.replicas();
  if (std::ranges::count_if(stripe.copies(), keeps) < wanted) return;
  for (Copy& copy : *stripe.mutable_copies()) {
    if (wanted > 0 && keeps(copy)) {
      --wanted;
    } else {
      copy.set_state(kLeaving);
    }
  }
}

// A list stays until a later pass finds its marks written, since a pass may be cut short.
void MarkRewound(RunState& run) {
  std::set<std::string> unmarked;
  for (auto& [id, record] : run.checkpoints) {
    bool done = true;
    for (const std::string& later : record.rewound()) {
      const auto at = run.checkpoints.find(absl::BytesToHexString(later));
      if (at == run.checkpoints.end() || at->second.removed()) continue;
      unmarked.insert(at->first);
      done = false;
    }
    if (done) record.clear_rewound();
  }
  for (const std::string& id : unmarked) run.checkpoints[id].set_removed(true);
}

}  // namespace

std::vector<Removal> ApplyRules(RunState& run, const Members& members,
                                const std::function<bool(const std::string& hold)>& lapsed) {
  std::vector<Removal> removals;
  if (!members.CheckEnough().ok()) return removals;
  std::erase_if(run.intents, [&](const auto& at) { return !members.IsPresent(at.second.owner()); });
  std::erase_if(run.holds, [&](const auto& at) {
    return !members.IsPresent(at.second.owner()) && lapsed(at.first);
  });

  MarkRewound(run);
  std::set<std::string> needed;
  for (const auto& [id, hold] : run.holds) needed.insert(hold.checkpoint());
  const Steps steps = run.ToSteps();
  for (auto& [id, record] : run.checkpoints) {
    if (record.removed() || run.IsWithheld(record)) continue;
    record.set_unproven(false);
    record.set_damaged(record.damaged() && run.LacksAStripe(record));
    const Record& newest = steps.at(record.summary().step());
    if (HexId(newest.summary) != id && !newest.suspect && !record.pinned()) {
      removals.push_back({record.summary(), WriterOf(newest.summary), "it was overwritten"});
    }
  }
  for (Removal& removal : Expired(steps)) {
    if (!needed.contains(HexId(removal.summary))) removals.push_back(std::move(removal));
  }
  for (const Removal& removal : removals) run.RecordOf(removal.summary).set_removed(true);
  for (const auto& [id, intent] : run.intents) needed.insert(intent.base());
  std::erase_if(run.checkpoints, [&](const auto& at) {
    return at.second.removed() && at.second.rewound().empty() && !needed.contains(at.first);
  });

  const RunState::Users users = run.UsersOfStripes();
  for (auto& [id, stripe] : run.stripes) {
    auto& copies = *stripe.mutable_copies();
    copies.erase(
        std::remove_if(copies.begin(), copies.end(),
                       [&](const Copy& copy) { return !members.nodes.contains(copy.node()); }),
        copies.end());
    if (users.contains(id)) {
      Trim(stripe, members);
    } else if (!run.IsIntended(id)) {
      for (Copy& copy : copies) copy.set_state(kLeaving);
    }
  }
  std::erase_if(run.stripes, [](const auto& at) { return at.second.copies().empty(); });
  return removals;
}

Shortage ShortageOf(const RunState& run, const std::string& stripe, const Members& members,
                    const std::function<bool(const std::string& node)>& awaited) {
  Shortage shortage;
  std::set<std::string> addresses;
  for (const Copy& copy : run.CopiesOf(stripe)) {
    const Member* member = members.Find(copy.node());
    if (member == nullptr || member->record.draining() || copy.state() == kLeaving) continue;
    addresses.insert(member->record.address());
    const bool counts = member->presence ? !copy.stalled()
                                         : copy.state() == kGood && awaited(copy.node()) &&
                                               !members.IsReplaced(copy.node());
    shortage.copies += counts ? 1 : 0;
  }
  shortage.missing = std::max(members.cluster.replicas(), shortage.copies) - shortage.copies;
  if (shortage.missing == 0) return shortage;
  for (const auto& [id, member] : members.nodes) {
    if (members.Keeps(id) && run.CopyOn(stripe, id) == nullptr) shortage.candidates.push_back(id);
  }
  // A node that was wiped gets back what it had.
  std::ranges::sort(shortage.candidates, std::greater(), [&](const std::string& node) {
    return std::pair(addresses.contains(members.AddressOf(node)), Affinity(node, stripe));
  });
  return shortage;
}

}  // namespace ckptd::server
