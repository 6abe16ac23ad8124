#include "server/cluster/metadata/rules.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "server/catalog/retention.h"
#include "server/catalog/steps.h"
#include "server/cluster/metadata/returns.h"

namespace ckptd::server {
namespace {

bool IsKept(const Copy& copy, const Members& members) {
  return copy.state() == kGood && !copy.away() && members.Keeps(copy.node());
}

// How many more zones could have a copy of a stripe that is in these.
uint32_t ZonesLacking(const std::set<std::string>& zones, const Members& members) {
  std::set<std::string> all = zones;
  for (const auto& [id, member] : members.nodes) {
    if (all.size() >= members.cluster.replicas()) break;
    if (members.Keeps(id)) all.insert(members.ZoneOf(id));
  }
  return all.size() - zones.size();
}

// One in each zone stays first. A copy that is on its way to a zone that lacks one may finish.
void Trim(cluster::StripeRecord& stripe, const Members& members) {
  const uint32_t wanted = members.cluster.replicas();
  std::set<std::string> zones;
  std::set<const Copy*> staying;
  for (const bool in_new_zone : {true, false}) {
    for (const Copy& copy : stripe.copies()) {
      if (staying.size() < wanted && IsKept(copy, members) &&
          zones.insert(members.ZoneOf(copy.node())).second == in_new_zone) {
        staying.insert(&copy);
      }
    }
  }
  if (staying.size() < wanted) return;
  for (Copy& copy : *stripe.mutable_copies()) {
    const bool spreads = copy.state() == kLacking && !copy.stalled() &&
                         members.Keeps(copy.node()) && zones.size() < wanted &&
                         zones.insert(members.ZoneOf(copy.node())).second;
    if (!spreads && !staying.contains(&copy)) copy.set_state(kLeaving);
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
    return at.second.removed() && at.second.rewound().empty() && !at.second.may_be_archived() &&
           !needed.contains(at.first);
  });
  for (auto& [id, record] : run.checkpoints) {
    const bool left = record.only_archived() || (record.removed() && record.may_be_archived());
    if (left && !needed.contains(id)) LeaveToArchive(record);
  }
  MarkUnchecked(run);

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

bool IsWellPlaced(const RunState& run, const std::string& stripe, const Members& members) {
  uint32_t kept = 0;
  std::set<std::string> zones;
  for (const Copy& copy : run.CopiesOf(stripe)) {
    if (!IsKept(copy, members)) continue;
    ++kept;
    zones.insert(members.ZoneOf(copy.node()));
  }
  return kept >= members.cluster.replicas() && ZonesLacking(zones, members) == 0;
}

Shortage ShortageOf(const RunState& run, const std::string& stripe, const Members& members,
                    const std::function<bool(const std::string& node)>& awaited) {
  Shortage shortage;
  std::set<std::string> addresses;
  std::set<std::string> zones;
  for (const Copy& copy : run.CopiesOf(stripe)) {
    const Member* member = members.Find(copy.node());
    if (member == nullptr || member->record.draining() || copy.state() == kLeaving) continue;
    addresses.insert(member->record.address());
    const bool counts = member->presence ? !copy.stalled()
                                         : copy.state() == kGood && awaited(copy.node()) &&
                                               !members.IsReplaced(copy.node());
    shortage.copies += counts ? 1 : 0;
    if (counts) zones.insert(members.ZoneOf(copy.node()));
  }
  const uint32_t too_few = std::max(members.cluster.replicas(), shortage.copies) - shortage.copies;
  shortage.missing = std::max(too_few, ZonesLacking(zones, members));
  if (shortage.missing == 0) return shortage;
  std::vector<std::string> nodes;
  for (const auto& [id, member] : members.nodes) {
    if (members.Keeps(id) && run.CopyOn(stripe, id) == nullptr) nodes.push_back(id);
  }
  // A node that was wiped gets back what it had.
  std::ranges::sort(nodes, std::greater(), [&](const std::string& node) {
    return std::pair(addresses.contains(members.AddressOf(node)), Affinity(node, stripe));
  });
  // The first of each zone that has no copy, then the others of those, and then the rest.
  std::multimap<int, std::string> ranked;
  std::set<std::string> taken;
  for (std::string& node : nodes) {
    const std::string zone = members.ZoneOf(node);
    if (!zones.contains(zone)) {
      ranked.emplace(taken.insert(zone).second ? 0 : 1, std::move(node));
    } else if (too_few > 0) {
      ranked.emplace(2, std::move(node));
    }
  }
  for (auto& [rank, node] : ranked) shortage.candidates.push_back(std::move(node));
  return shortage;
}

}  // namespace ckptd::server
