#include "server/catalog/content_table.h"

#include <cstring>
#include <iterator>

#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::server {

template <typename T>
std::span<const T> ContentTable::Keep(const void* values, size_t count) {
  if (count == 0) return {};
  T* const kept = std::pmr::polymorphic_allocator<T>(&memory_).allocate(count);
  std::memcpy(kept, values, count * sizeof(T));
  return {kept, count};
}

std::pair<size_t, bool> ContentTable::Place(const Digest& digest, uint64_t bytes,
                                            const ShardTable::Row& row) {
  const auto [at, fresh] = by_digest_and_length_.try_emplace({digest, bytes}, contents_.size());
  if (fresh) contents_.push_back({digest, bytes, &row, std::pmr::map<uint64_t, Landing>(&memory_)});
  return {at->second, fresh};
}

void ContentTable::Inherit(size_t number, const PreviousCheckpoint::Stored& stored) {
  Content& content = contents_[number];
  content.inherited = true;
  for (const PackRead& read : stored.reads) {
    content.landings[read.bytes.begin] = {
        read.pack, read.stored, read.bytes.length(),
        Keep<uint32_t>(read.block_sizes.data(), read.block_sizes.size()),
        Keep<Digest>(&stored.digests[read.bytes.begin / kBlockBytes],
                     BlockCount(read.bytes.length()))};
  }
}

void ContentTable::Land(const v1::Request& put, uint32_t pack, uint64_t offset) {
  const char* digests = put.digests().data();
  uint64_t at = 0;
  for (const v1::Piece& piece : put.pieces()) {
    const Range stored = {offset + at, offset + at + LinkBytes(piece)};
    const uint64_t blocks = BlockCount(piece.length());
    auto& landings = contents_[piece.shard()].landings;
    const auto next = landings.lower_bound(piece.offset() + piece.length());
    if (next == landings.begin() ||
        std::prev(next)->first + std::prev(next)->second.length <= piece.offset()) {
      landings.try_emplace(
          next, piece.offset(),
          Landing{pack, stored, piece.length(),
                  Keep<uint32_t>(piece.block_sizes().data(), piece.block_sizes().size()),
                  Keep<Digest>(digests, blocks)});
    }
    digests += blocks * sizeof(Digest);
    at = NextPieceOffset(at + stored.length());
  }
}

absl::Status ContentTable::Finish(PackList& packs, std::vector<Digest>& digests,
                                  v1::Summary& summary) {
  for (Content& content : contents_) {
    if (content.uses == 0) continue;
    content.first_block = digests.size();
    uint64_t landed = 0;
    for (auto& [offset, landing] : content.landings) {
      landed += landing.length;
      digests.insert(digests.end(), landing.digests.begin(), landing.digests.end());
      landing.pack = packs.Use(landing.pack, landing.stored, content.inherited);
      summary.set_stored_bytes(summary.stored_bytes() + landing.stored.length());
    }
    if (landed != content.bytes ||
        ShardDigest(std::span(digests).subspan(content.first_block)) != content.digest) {
      return Error(Code::kAborted, NameOf(ShardTable::Described(*content.first)),
                   " was not sent as it was declared");
    }
  }
  return absl::OkStatus();
}

void ContentTable::Describe(size_t number, v1::Shard& shard) const {
  const Content& content = contents_[number];
  shard.set_digest(&content.digest, sizeof(Digest));
  shard.set_first_block(content.first_block);
  for (const auto& [offset, landing] : content.landings)
    AppendExtent(shard, landing.pack, landing.stored, landing.block_sizes, landing.length);
}

}  // namespace ckptd::server
