#include "server/catalog/pack_list.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/layout/slot_layout.h"

namespace ckptd::server {

PackList::PackList(std::vector<v1::PackRef> own, const PreviousCheckpoint* previous)
    : previous_(previous) {
  for (v1::PackRef& pack : own) listed_.push_back({std::move(pack)});
}

uint32_t PackList::Use(uint32_t pack, Range stored, bool inherited) {
  if (inherited) {
    const auto [at, added] = inherited_.try_emplace(pack, listed_.size());
    if (added) listed_.push_back({previous_->ref(pack)});
    pack = at->second;
  }
  listed_[pack].used.push_back(stored);
  return pack;
}

absl::Status PackList::Finish(v1::Root& root) {
  for (const auto& [index, location] : inherited_) RETURN_IF_ERROR(previous_->Check(index));
  for (Listed& one : listed_) {
    v1::PackRef& ref = *root.add_packs() = std::move(one.ref);
    uint64_t used = 0;
    uint64_t reached = 0;  // Shards may share some of their blocks.
    std::ranges::sort(one.used, {}, &Range::begin);
    for (const Range& range : one.used) {
      const uint64_t begin = std::max(reached, RoundDown(range.begin, kPieceAlignment));
      reached = std::max(reached, NextPieceOffset(range.end));
      used += reached - begin;
    }
    ref.set_used_bytes(used);
    ref.clear_unused();
    for (const Range& range : GapsAround(std::move(one.used), ref.length())) {
      v1::PackRef::Gap& gap = *ref.add_unused();
      gap.set_begin(range.begin);
      gap.set_end(range.end);
    }
  }
  return absl::OkStatus();
}

}  // namespace ckptd::server
