#include "server/catalog/pack_list.h"

#include <utility>

#include "absl/time/clock.h"
#include "common/slot_layout.h"

namespace ckptd::server {

PackList::PackList(const std::vector<PackWriter::Written>& own, const Base* base) : base_(base) {
  for (const PackWriter::Written& pack : own) {
    v1::PackRef& ref = listed_.emplace_back().ref;
    ref.set_id(pack.hold->id.Bytes());
    ref.set_length(pack.length);
    ref.set_written_unix_ms(absl::ToUnixMillis(absl::Now()));
  }
}

void PackList::Use(v1::Extent& extent, bool inherited) {
  if (inherited) {
    const auto [at, added] = inherited_.try_emplace(extent.pack(), listed_.size());
    if (added) listed_.push_back({base_->ref(extent.pack())});
    extent.set_pack(at->second);
  }
  listed_[extent.pack()].used.push_back({extent.offset(), extent.offset() + extent.length()});
}

absl::StatusOr<PackHolds> PackList::Finish(Packs& packs, v1::Root& root) {
  for (const auto& [index, place] : inherited_) {
    if (!base_->pack(index).suspect) continue;
    return Error(Code::kAborted, "it refers to ", base_->pack(index).path,
                 ", which has just failed a check; save again, and those bytes will be sent");
  }
  PackHolds holds;
  for (Listed& one : listed_) {
    v1::PackRef& ref = *root.add_packs() = std::move(one.ref);
    uint64_t used = 0;
    for (const Range& range : one.used) used += NextPieceOffset(range.end - range.begin);
    ref.set_used_bytes(used);
    ref.clear_unused();
    for (const Range& range : GapsAround(std::move(one.used), ref.length())) {
      v1::PackRef::Gap& gap = *ref.add_unused();
      gap.set_begin(range.begin);
      gap.set_end(range.end);
    }
    holds.push_back(HoldFor(ref, packs));
  }
  return holds;
}

}  // namespace ckptd::server
