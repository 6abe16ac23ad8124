#include "client/plan/restore_plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/plan/state_check.h"
#include "common/layout/box.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// Returns the bytes that this saves.
absl::StatusOr<uint64_t> DropTied(std::vector<Want>& wants) {
  std::map<std::tuple<std::byte*, Pattern, Pattern, uint64_t>, const v1::Shard*> filled;
  absl::flat_hash_map<const std::byte*, int> users(wants.size());
  for (const Want& want : wants) ++users[want.to.base];
  if (users.size() == wants.size()) return 0;
  std::vector<Want> kept;
  uint64_t tied = 0;
  for (Want& want : wants) {
    if (users[want.to.base] == 1) {
      kept.push_back(std::move(want));
      continue;
    }
    const v1::Shard& shard = want.stored->shard;
    const auto [first, added] =
        filled.try_emplace({want.to.base, want.to.pattern, want.from, ShardBytes(shard)}, &shard);
    if (!added && first->second->digest() == shard.digest()) {
      tied += want.from.bytes();
    } else if (!added && want.from.bytes() == ShardBytes(shard)) {
      return Error(Code::kFailedPrecondition, NameOf(*first->second), " and ", NameOf(shard),
                   " share their memory in the state, and differ in the checkpoint");
    } else {
      kept.push_back(std::move(want));
    }
  }
  wants = std::move(kept);
  return tied;
}

void SortAsSaved(std::vector<Want>& wants) {
  // Small keys, since there may be millions.
  std::vector<std::tuple<Memory*, uint64_t, Want*>> order;
  order.reserve(wants.size());
  for (Want& want : wants) order.emplace_back(want.memory, want.stored->shard.first_block(), &want);
  std::ranges::sort(order);
  std::vector<Want> sorted;
  sorted.reserve(wants.size());
  for (const auto& [memory, block, want] : order) sorted.push_back(std::move(*want));
  wants = std::move(sorted);
}

}  // namespace

absl::StatusOr<RestorePlan> PlanRestore(const State& views, const Listing& shards,
                                        const std::vector<std::string>& missing,
                                        MemoryMap& memories) {
  RestorePlan plan{.footprint = {.written = true}};
  plan.wants.reserve(views.size());
  Locator locator(memories);
  for (const View& view : views) {
    const Box box = BoxOf(*view.shard);
    uint64_t filled = 0;
    for (const Listing::Stored& stored :
         OfRank(shards.Named(view.shard->name()), RankOf(*view.shard))) {
      const std::optional<Box> both = Intersect(box, BoxOf(stored.shard));
      if (!both) continue;
      Want& want = plan.wants.emplace_back(Want{.stored = &stored,
                                                .from = PatternOf(*both, stored.shard, {}),
                                                .to = view.RegionOf(*both)});
      ASSIGN_OR_RETURN(want.memory, locator.Locate(view, want.to));
      plan.footprint.Add(want.memory, want.to);
      filled += both->Elements();
    }
    if (filled != box.Elements() &&
        (filled > 0 || !std::ranges::binary_search(missing, view.shard->name()))) {
      return Error(Code::kDataLoss, "the manifest has ", filled, " of the ", box.Elements(),
                   " elements that are wanted of ", NameOf(*view.shard));
    }
  }
  ASSIGN_OR_RETURN(plan.tied_bytes, DropTied(plan.wants));
  SortAsSaved(plan.wants);
  return plan;
}

RestorePlan PlanVerify(const Listing& shards) {
  RestorePlan plan;
  for (const Listing::Stored& stored : shards.all()) {
    const uint64_t bytes = ShardBytes(stored.shard);
    if (bytes > 0) plan.wants.push_back({.stored = &stored, .from = {.run = bytes}});
  }
  SortAsSaved(plan.wants);
  return plan;
}

}  // namespace ckptd::client
