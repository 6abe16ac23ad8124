#include "common/layout/extents.h"

#include <algorithm>
#include <numeric>

#include "common/codec/codec.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/limits.h"

namespace ckptd {
namespace {

std::span<const uint32_t> SizesIn(const v1::Extent& extent) {
  return {extent.block_sizes().data(), static_cast<size_t>(extent.block_sizes_size())};
}

uint64_t SumOfSizes(std::span<const uint32_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
}

bool HoldsItsBytes(const v1::Shard& shard) {
  uint64_t left = ShardBytes(shard);
  bool sound = left <= kMaxTensorBytes;
  for (const v1::Extent& extent : shard.extents()) {
    const uint64_t length = extent.length();
    sound = sound && extent.offset() <= kMaxTensorBytes && length > 0 && length <= left &&
            (length == left || length % kBlockBytes == 0);
    if (!extent.block_sizes().empty()) {
      sound = sound && extent.offset() % kBlockHeaderBytes == 0 &&
              AreStoredSizes(SizesIn(extent), length);
    }
    left -= length;
  }
  return sound && left == 0;
}

}  // namespace

PackRead PackRead::Covering(Range wanted) const {
  const Range blocks = {RoundDown(wanted.begin, kBlockBytes),
                        std::min(RoundUp(wanted.end, kBlockBytes), bytes.end)};
  uint64_t skipped = blocks.begin - bytes.begin;
  uint64_t length = blocks.length();
  const uint64_t first = skipped / kBlockBytes;
  std::span<const uint32_t> sizes = block_sizes;
  if (encoded()) {
    skipped = SumOfSizes(sizes.first(first));
    sizes = sizes.subspan(first, BlockCount(length));
    length = SumOfSizes(sizes);
  }
  return {pack,
          {stored.begin + skipped, stored.begin + skipped + length},
          blocks,
          first_block + first,
          {sizes.begin(), sizes.end()}};
}

PackRead PackRead::Prefix(uint64_t limit) const {
  if (stored.length() <= limit) return *this;
  uint64_t blocks = encoded() ? 0 : limit / kBlockBytes;
  while (encoded() && block_sizes[blocks] <= limit) limit -= block_sizes[blocks++];
  return Covering({bytes.begin, bytes.begin + blocks * kBlockBytes});
}

PackReads ReadsOf(const v1::Shard& shard, Range wanted, uint64_t max_bytes) {
  PackReads reads;
  if (wanted.begin >= wanted.end) return reads;
  const uint64_t step = RoundDown(std::min(max_bytes, kMaxTensorBytes), kBlockBytes);
  Range bytes = {0, 0};
  for (const v1::Extent& extent : shard.extents()) {
    bytes = {bytes.end, bytes.end + extent.length()};
    if (bytes.begin >= wanted.end) break;
    if (bytes.end <= wanted.begin) continue;
    const PackRead whole = {extent.pack(),
                            StoredRangeOf(extent),
                            bytes,
                            shard.first_block() + bytes.begin / kBlockBytes,
                            {extent.block_sizes().begin(), extent.block_sizes().end()}};
    const uint64_t end = std::min(wanted.end, bytes.end);
    for (uint64_t at = std::max(RoundDown(wanted.begin, kBlockBytes), bytes.begin); at < end;
         at += step) {
      reads.push_back(whole.Covering({at, std::min(at + step, end)}));
    }
  }
  return reads;
}

void AppendExtent(v1::Shard& shard, uint32_t pack, Range stored,
                  std::span<const uint32_t> block_sizes, uint64_t length) {
  v1::Extent* last = shard.extents().empty() ? nullptr : &*shard.mutable_extents()->rbegin();
  if (last == nullptr || !block_sizes.empty() || !last->block_sizes().empty() ||
      last->pack() != pack || StoredRangeOf(*last).end != stored.begin) {
    last = shard.add_extents();
    last->set_pack(pack);
    last->set_offset(stored.begin);
    last->mutable_block_sizes()->Add(block_sizes.begin(), block_sizes.end());
  }
  last->set_length(last->length() + (block_sizes.empty() ? stored.length() : length));
}

Range StoredRangeOf(const v1::Extent& extent) {
  const std::span<const uint32_t> sizes = SizesIn(extent);
  return {extent.offset(), extent.offset() + (sizes.empty() ? extent.length() : SumOfSizes(sizes))};
}

absl::Status CheckExtents(const v1::Shard& shard) {
  bool sound = CheckChain(shard).ok();
  for (int layer = 0; layer < LayerCount(shard); ++layer)
    sound = sound && HoldsItsBytes(LayerOf(shard, layer));
  if (sound) return absl::OkStatus();
  return Error(Code::kDataLoss, "the extents of ", NameOf(shard), " do not hold its bytes");
}

}  // namespace ckptd
