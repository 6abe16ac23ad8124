#include "client/plan/view.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "common/layout/box.h"
#include "common/layout/dtype.h"
#include "common/layout/shard.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {

Pattern PatternOf(const Box& box, const v1::Shard& shard, const Shape& strides) {
  const Box own = BoxOf(shard);
  Box within = box;
  for (size_t axis = 0; axis < own.offset.size(); ++axis) within.offset[axis] -= own.offset[axis];
  return Pattern::Of(within, own.size, strides, DTypeBits(shard.dtype()));
}

Region View::Whole() const {
  int64_t dense = 1;
  for (int axis = static_cast<int>(strides.size()); axis-- > 0; dense *= shard->size(axis)) {
    if (strides[axis] != dense || shard->size(axis) == 0) return RegionOf(BoxOf(*shard));
  }
  return {data, {.run = ShardBytes(*shard)}};
}

absl::Status CheckView(const View& view) {
  RETURN_IF_ERROR(CheckShard(*view.shard));
  absl::Status status =
      CheckStrides(BoxOf(*view.shard).size, view.strides, DTypeBits(view.shard->dtype()));
  if (view.data == nullptr && ShardBytes(*view.shard) > 0) {
    status = absl::InvalidArgumentError("its data pointer is null");
  }
  return status.ok() ? status : Annotate(status, Quote(view.shard->name()));
}

absl::StatusOr<Memory*> MemoryLocator::Find(const std::byte* address) {
  if (address < last_.bytes.data() || address >= std::to_address(last_.bytes.end())) {
    ASSIGN_OR_RETURN(last_, memories_.Find(address));
  }
  return last_.memory;
}

absl::StatusOr<Memory*> MemoryLocator::Locate(const View& view, const Region& region) {
  const Span whole = Span::Whole(region);
  if (whole.length == 0) return &memories_.host();
  absl::StatusOr<Memory*> memory = Find(region.At(0));
  if (!memory.ok()) return Annotate(memory.status(), NameOf(*view.shard));
  // A kernel that read past an allocation would take the caller's whole context down.
  if (Find(region.At(whole.length - 1)) != memory) {
    return Error(Code::kInvalidArgument, NameOf(*view.shard),
                 " does not end in the memory that it starts in; check its shape and dtype");
  }
  return memory;
}

State ForRank(State state, int32_t rank) {
  for (View& view : state) {
    if (!view.shard->has_rank()) continue;
    auto own = std::make_shared<v1::Shard>(*view.shard);
    own->set_rank(view.of_rank.value_or(rank));
    view.shard = std::move(own);
  }
  return state;
}

absl::Status CheckState(const State& state, bool whole) {
  absl::flat_hash_map<absl::string_view, size_t> counts(state.size());
  bool all_whole = true;
  for (const View& view : state) {
    ++counts[view.shard->name()];
    all_whole = all_whole && std::ranges::equal(view.shard->size(), view.shard->shape());
  }
  if (counts.size() == state.size() && (all_whole || !whole)) return absl::OkStatus();
  std::map<EntryKey, std::vector<const v1::Shard*>> entries;
  for (const View& view : state) {
    const v1::Shard& shard = *view.shard;
    // Most are alone and whole, with nothing to check.
    if (counts[shard.name()] > 1 || (whole && !std::ranges::equal(shard.size(), shard.shape()))) {
      entries[KeyOf(shard)].push_back(&shard);
    }
  }
  for (const auto& [key, shards] : entries) {
    const v1::Shard& first = *shards[0];
    std::vector<Box> boxes;
    for (const v1::Shard* shard : shards) {
      if (!SameType(first, *shard)) {
        return Error(Code::kInvalidArgument, NameOf(first), " was added as ", TypeOf(first),
                     " and as ", TypeOf(*shard));
      }
      boxes.push_back(BoxOf(*shard));
    }
    if (!whole) continue;
    if (shards.size() > 1 && boxes[0] == boxes[1] && boxes[0].Elements() > 0) {
      return Error(Code::kInvalidArgument, NameOf(first), " was added twice");
    }
    if (const absl::Status cover = CheckCover(std::move(boxes), ShapeOf(first)); !cover.ok()) {
      return Annotate(cover, NameOf(first));
    }
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
