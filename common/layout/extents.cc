#include "common/layout/extents.h"

#include <algorithm>

#include "common/layout/shard.h"
#include "common/limits.h"

namespace ckptd {

PackRead PackRead::Covering(Range wanted) const {
  PackRead part = *this;
  part.bytes = {RoundDown(wanted.begin, kBlockBytes),
                std::min(RoundUp(wanted.end, kBlockBytes), bytes.end)};
  const uint64_t skipped = part.bytes.begin - bytes.begin;
  part.first_block += skipped / kBlockBytes;
  switch (encoding) {
    case Encoding::kRaw:
      part.stored = {stored.begin + skipped, stored.begin + skipped + part.bytes.length()};
  }
  return part;
}

PackRead PackRead::Prefix(uint64_t limit) const {
  if (stored.length() <= limit) return *this;
  uint64_t fitting = 0;
  switch (encoding) {
    case Encoding::kRaw:
      fitting = RoundDown(limit, kBlockBytes);
  }
  return Covering({bytes.begin, bytes.begin + fitting});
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
    const PackRead whole = {extent.pack(), StoredRangeOf(extent), Encoding::kRaw, bytes,
                            shard.first_block() + bytes.begin / kBlockBytes};
    const uint64_t end = std::min(wanted.end, bytes.end);
    for (uint64_t at = std::max(RoundDown(wanted.begin, kBlockBytes), bytes.begin); at < end;
         at += step) {
      reads.push_back(whole.Covering({at, std::min(at + step, end)}));
    }
  }
  return reads;
}

void AppendExtent(v1::Shard& shard, uint32_t pack, Range stored, Encoding encoding) {
  v1::Extent* last = shard.extents().empty() ? nullptr : &*shard.mutable_extents()->rbegin();
  switch (encoding) {
    case Encoding::kRaw:
      if (last == nullptr || last->pack() != pack || StoredRangeOf(*last).end != stored.begin) {
        last = shard.add_extents();
        last->set_pack(pack);
        last->set_offset(stored.begin);
      }
      last->set_length(last->length() + stored.length());
  }
}

Range StoredRangeOf(const v1::Extent& extent) {
  return {extent.offset(), extent.offset() + extent.length()};
}

absl::Status CheckExtents(const v1::Shard& shard) {
  uint64_t left = ShardBytes(shard);
  bool sound = left <= kMaxTensorBytes;
  for (const v1::Extent& extent : shard.extents()) {
    const uint64_t length = extent.length();
    sound = sound && extent.offset() <= kMaxTensorBytes && length > 0 && length <= left &&
            (length == left || length % kBlockBytes == 0);
    left -= length;
  }
  if (sound && left == 0) return absl::OkStatus();
  return Error(Code::kDataLoss, "the extents of ", NameOf(shard), " do not hold its bytes");
}

}  // namespace ckptd
