#include "client/run/references.h"

#include <algorithm>
#include <optional>

#include "common/layout/shard.h"

namespace ckptd::client {

References::Kept& References::For(Memory& memory, std::span<const v1::Shard* const> shards,
                                  uint64_t budget, CopyPlace place) {
  std::vector<std::string> places;
  std::vector<std::optional<uint64_t>> offsets;
  uint64_t bytes = 0;
  for (const v1::Shard* shard : shards) {
    places.push_back(PlaceOf(*shard));
    const uint64_t size = RoundUp(ShardBytes(*shard), kPieceAlignment);
    offsets.push_back(size <= budget - bytes ? std::optional(bytes) : std::nullopt);
    if (offsets.back()) bytes += size;
  }
  Room& room = rooms_[&memory];
  // A new one has to be read back, which a little more room does not pay for.
  const uint64_t had = room.kept.bytes;
  if (room.places == places && had <= budget && bytes <= had + had / 8) return room.kept;

  room = {.places = std::move(places), .kept = {.copies = std::vector<std::byte*>(shards.size())}};
  if (bytes == 0) return room.kept;
  const auto made =
      memory.on_host() ? memory.differences().BorrowRoom(bytes) : memory.BorrowSpare(bytes, place);
  if (!made.ok()) return room.kept;
  room.owner = *made;
  room.kept.bytes = bytes;
  for (size_t at = 0; at < shards.size(); ++at) {
    if (offsets[at]) room.kept.copies[at] = room.owner.get() + *offsets[at];
  }
  return room.kept;
}

void References::KeepOnly(std::span<Memory* const> memories) {
  std::erase_if(rooms_,
                [&](const auto& at) { return std::ranges::count(memories, at.first) == 0; });
}

}  // namespace ckptd::client
