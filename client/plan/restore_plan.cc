#include "client/plan/restore_plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/plan/state_check.h"
#include "common/layout/box.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// Returns the bytes that this saves.
absl::StatusOr<uint64_t> DropTied(std::vector<ShardRead>& reads) {
  std::map<std::tuple<std::byte*, Pattern, Pattern, uint64_t>, const v1::Shard*> filled;
  absl::flat_hash_map<const std::byte*, int> users(reads.size());
  for (const ShardRead& read : reads) ++users[read.to.base];
  if (users.size() == reads.size()) return 0;
  std::vector<ShardRead> kept;
  uint64_t tied = 0;
  for (ShardRead& read : reads) {
    if (users[read.to.base] == 1) {
      kept.push_back(std::move(read));
      continue;
    }
    const v1::Shard& shard = read.stored->shard;
    const auto [first, added] =
        filled.try_emplace({read.to.base, read.to.pattern, read.from, ShardBytes(shard)}, &shard);
    if (!added && ContentDigest(*first->second) == ContentDigest(shard)) {
      tied += read.from.bytes();
    } else if (!added && read.whole()) {
      return Error(Code::kFailedPrecondition, NameOf(*first->second), " and ", NameOf(shard),
                   " share their memory in the state, and differ in the checkpoint");
    } else {
      kept.push_back(std::move(read));
    }
  }
  reads = std::move(kept);
  return tied;
}

// The reads of one view never share a byte, though their addresses may interleave.
void MarkOverlaps(std::vector<ShardRead>& reads) {
  const auto plain = [](const ShardRead& read) { return read.stored->differences == nullptr; };
  if (std::ranges::all_of(reads, plain)) return;
  std::vector<std::pair<Range, ShardRead*>> by_address;
  by_address.reserve(reads.size());
  for (ShardRead& read : reads) by_address.emplace_back(read.to.Addresses(), &read);
  ForEachOverlap(by_address, [](std::span<const std::pair<Range, ShardRead*>> group) {
    const bool several = std::ranges::any_of(
        group, [&](const auto& one) { return one.second->view != group[0].second->view; });
    for (const auto& [addresses, read] : group) read->overlaps = several;
  });
}

void SortAsSaved(std::vector<ShardRead>& reads) {
  // Small keys, since there may be millions.
  std::vector<std::tuple<Memory*, uint64_t, ShardRead*>> order;
  order.reserve(reads.size());
  for (ShardRead& read : reads) order.emplace_back(read.memory, read.first_block, &read);
  if (std::ranges::is_sorted(order)) return;
  std::ranges::sort(order);
  std::vector<ShardRead> sorted;
  sorted.reserve(reads.size());
  for (const auto& [memory, block, read] : order) sorted.push_back(std::move(*read));
  reads = std::move(sorted);
}

// The reads do not have their memory yet.
absl::Status AddReads(const View& view, const ManifestIndex& shards,
                      const std::vector<std::string>& missing, std::vector<ShardRead>& reads) {
  const Box box = BoxOf(*view.shard);
  uint64_t filled = 0;
  // A tensor may be stored as thousands of shards, and be wanted as as many views.
  const auto entry = OfRank(shards.Named(view.shard->name()), RankOf(*view.shard));
  const auto first = std::ranges::upper_bound(
      entry, box.Elements() == 0 || box.offset.empty() ? -1 : box.offset[0], {},
      &ManifestIndex::Stored::reach);
  for (const ManifestIndex::Stored& stored : std::span(first, entry.end())) {
    // The entries that the state was checked against may have come in another reply.
    if (!SameType(stored.shard, *view.shard))
      return Error(Code::kDataLoss, "the manifest has two types for ", NameOf(*view.shard));
    const std::optional<Box> both = Intersect(box, BoxOf(stored.shard));
    if (!both) continue;
    reads.push_back({.stored = &stored,
                     .from = PatternOf(*both, stored.shard, {}),
                     .to = view.RegionOf(*both),
                     .view = &view});
    filled += both->Elements();
    if (filled == box.Elements()) break;
  }
  if (filled == box.Elements() ||
      (filled == 0 && std::ranges::binary_search(missing, view.shard->name()))) {
    return absl::OkStatus();
  }
  return Error(Code::kDataLoss, "the manifest has ", filled, " of the ", box.Elements(),
               " elements that are wanted of ", NameOf(*view.shard));
}

}  // namespace

absl::StatusOr<RestorePlan> PlanRestore(const State& views, const ManifestIndex& shards,
                                        const std::vector<std::string>& missing,
                                        MemoryMap& memories) {
  std::vector<std::vector<ShardRead>> runs(views.size() / kTensorsAtOnce + 1);
  RETURN_IF_ERROR(InParallel(views.size(), kTensorsAtOnce, [&](size_t at, size_t end) {
    std::vector<ShardRead>& reads = runs[at / kTensorsAtOnce];
    reads.reserve(end - at);
    for (; at < end; ++at) RETURN_IF_ERROR(AddReads(views[at], shards, missing, reads));
    return absl::OkStatus();
  }));
  RestorePlan plan{.memory_ranges = {.written = true}};
  plan.reads.reserve(views.size());
  MemoryLocator locator(memories);
  for (std::vector<ShardRead>& reads : runs) {
    for (ShardRead& read : reads) {
      ASSIGN_OR_RETURN(read.memory, locator.Locate(*read.view, read.to));
      plan.memory_ranges.Add(read.memory, read.to);
      plan.reads.push_back(std::move(read));
    }
  }
  ASSIGN_OR_RETURN(plan.tied_bytes, DropTied(plan.reads));
  MarkOverlaps(plan.reads);
  SortAsSaved(plan.reads);
  return plan;
}

RestorePlan PlanVerify(const ManifestIndex& shards) {
  RestorePlan plan;
  for (const ManifestIndex::Stored& stored : shards.all()) {
    for (int at = 0; at < LayerCount(stored.shard); ++at) {
      const uint64_t bytes = ShardBytes(stored.Layer(at).shard);
      if (bytes > 0) plan.reads.push_back({.stored = &stored.Layer(at), .from = {.run = bytes}});
    }
  }
  SortAsSaved(plan.reads);
  return plan;
}

}  // namespace ckptd::client
