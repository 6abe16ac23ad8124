#include "server/cluster/node/metadata_collector.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/log.h"
#include "server/cluster/metadata/rules.h"
#include "server/cluster/node/adoption.h"

namespace ckptd::server {

bool MetadataCollector::IsDead(const std::string& id, const cluster::IntentRecord& intent) const {
  return context_.Owns(intent.owner()) && context_.saves.Current(id).empty();
}

bool MetadataCollector::IsDead(const std::string& id, const cluster::HoldRecord& hold) const {
  return context_.Owns(hold.owner()) && context_.readers.Current(hold.checkpoint()) != id;
}

void MetadataCollector::Pass(const ClusterView& view) {
  const absl::Time now = SteadyNow();
  const std::map<std::string, absl::Time> orphaned = std::exchange(orphaned_, {});
  std::map<std::string, RunView> settled = std::exchange(collected_, {});
  const auto lapsed = [&](const std::string& hold) {
    return orphaned_.contains(hold) && now - orphaned_[hold] >= context_.grace;
  };
  const auto dead = [&](const auto& at) { return IsDead(at.first, at.second); };

  for (const auto& [key, run] : view.runs) {
    bool due = std::ranges::any_of(run->intents, dead) || std::ranges::any_of(run->holds, dead);
    const bool in_charge = view.members->InChargeOf(key) == context_.id();
    for (const auto& [id, hold] : run->holds) {
      if (view.members->IsPresent(hold.owner())) continue;
      orphaned_[id] = orphaned.contains(id) ? orphaned.at(id) : now;
      due = due || (in_charge && lapsed(id));
    }
    const RunView seen{view.members, run};
    due = due || (in_charge && settled[key] != seen);
    if (in_charge && due && view.members->CheckReady().ok()) LogWithheld(*run);
    const auto change = [&](RunState& state, const Members& members) {
      std::erase_if(state.intents, dead);
      std::erase_if(state.holds, dead);
      return ApplyRules(state, members, lapsed);
    };
    if (!due || UpdateAndLog(context_.metadata, run->run, change).ok()) collected_[key] = seen;
  }
}

void MetadataCollector::LogWithheld(const RunState& run) {
  for (const auto& [id, record] : run.checkpoints) {
    if (!record.removed() && run.IsWithheld(record) && withheld_.insert(id).second) {
      Log(Level::kWarning, WhyWithheld(record));
    }
  }
}

absl::Status UpdateAndLog(MetadataStore& metadata, const std::string& run,
                          const RemovingChange& change) {
  std::vector<Removal> removals;
  RETURN_IF_ERROR(metadata.Update(run, [&](RunState& state, const Members& members) {
    ASSIGN_OR_RETURN(removals, change(state, members));
    return absl::OkStatus();
  }));
  for (const Removal& removal : removals) LogRemoval(removal);
  return absl::OkStatus();
}

void CollectNow(MetadataStore& metadata, const std::string& run) {
  const auto change = [](RunState& state, const Members& members) {
    return ApplyRules(state, members, [](const std::string& /*hold*/) { return false; });
  };
  UpdateAndLog(metadata, run, change).IgnoreError();
}

}  // namespace ckptd::server
