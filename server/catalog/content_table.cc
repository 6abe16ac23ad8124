#include "server/catalog/content_table.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "common/layout/chains.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

Ranges GapsIn(const ContentTable::Content& content) {
  Ranges gaps;
  uint64_t reached = 0;
  for (const auto& [offset, landing] : content.landings) {
    if (offset > reached) gaps.push_back({reached, offset});
    reached = offset + landing.length;
  }
  if (reached < content.bytes) gaps.push_back({reached, content.bytes});
  return gaps;
}

}  // namespace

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

Digest ContentTable::DigestOf(const ShardTable::Row& row) const {
  return row.chain == nullptr ? contents_[row.content].digest
                              : DigestFrom(row.chain->links.back().difference.to());
}

void ContentTable::CountUse(const ShardTable::Row& row, int count) {
  contents_[row.content].uses += count;
  if (row.chain == nullptr) return;
  for (const Chain::Link& link : row.chain->links) contents_[link.content].uses += count;
}

void ContentTable::Inherit(size_t number, const PreviousCheckpoint::Stored& stored) {
  Content& content = contents_[number];
  content.inherited = true;
  Refer(content, stored, {{0, content.bytes}});
}

void ContentTable::Refer(Content& content, const PreviousCheckpoint::Stored& stored,
                         const Ranges& ranges) {
  for (const Range& range : ranges) {
    const auto* extent = std::ranges::upper_bound(
        stored.reads, range.begin, {}, [](const PackRead& one) { return one.bytes.end; });
    for (; extent != stored.reads.end() && extent->bytes.begin < range.end; ++extent) {
      const PackRead read = extent->Covering(
          {std::max(range.begin, extent->bytes.begin), std::min(range.end, extent->bytes.end)});
      content.landings[read.bytes.begin] = {
          read.pack,
          read.stored,
          read.bytes.length(),
          Keep<uint32_t>(read.block_sizes.data(), read.block_sizes.size()),
          Keep<Digest>(&stored.digests[read.bytes.begin / kBlockBytes],
                       BlockCount(read.bytes.length())),
          /*inherited=*/true};
    }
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

absl::Status ContentTable::Finish(const PreviousCheckpoint* previous, PackList& packs,
                                  std::vector<Digest>& digests, v1::Summary& summary) {
  for (Content& content : contents_) {
    if (content.uses == 0) continue;
    if (const Ranges gaps = GapsIn(content); !gaps.empty() && previous != nullptr) {
      const auto stored = previous->AtPlaceOf(ShardTable::Described(*content.first));
      if (stored) Refer(content, *stored, gaps);
    }
    content.first_block = digests.size();
    uint64_t landed = 0;
    for (auto& [offset, landing] : content.landings) {
      landed += landing.length;
      digests.insert(digests.end(), landing.digests.begin(), landing.digests.end());
      landing.pack = packs.Use(landing.pack, landing.stored, landing.inherited);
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

void ContentTable::Describe(const ShardTable::Row& row, v1::Shard& shard) const {
  DescribeLayer(row.content, shard);
  if (row.chain == nullptr) return;
  for (const Chain::Link& link : row.chain->links) {
    v1::Difference& difference = *shard.add_differences() = link.difference;
    v1::Shard& stored = *difference.mutable_stored() =
        BlobFor(shard, contents_[link.content].bytes);
    DescribeLayer(link.content, stored);
  }
}

void ContentTable::DescribeLayer(size_t number, v1::Shard& layer) const {
  const Content& content = contents_[number];
  layer.set_digest(&content.digest, sizeof(Digest));
  layer.set_first_block(content.first_block);
  for (const auto& [offset, landing] : content.landings)
    AppendExtent(layer, landing.pack, landing.stored, landing.block_sizes, landing.length);
}

}  // namespace ckptd::server
