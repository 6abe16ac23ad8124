#include "common/layout/chains.h"

#include <algorithm>
#include <utility>

#include "common/codec/difference_format.h"
#include "common/digest.h"
#include "common/layout/shard.h"

namespace ckptd {
namespace {

bool FitsShard(const v1::Difference& difference, const v1::Shard& shard) {
  uint64_t left = ShardBytes(shard);
  if (left > kMaxPatchedShardBytes ||
      std::cmp_not_equal(difference.segment_sizes_size(), SegmentCount(left))) {
    return false;
  }
  uint64_t total = 0;
  for (const uint32_t size : difference.segment_sizes()) {
    const uint64_t length = std::min(left, kSegmentBytes);
    if (size % kSegmentAlignment != 0 || size > kMaxStoredSegmentBytes ||
        (size > 0 && size < BlockCount(length) * sizeof(RecordEntry))) {
      return false;
    }
    left -= length;
    total += size;
  }
  const v1::Shard& stored = difference.stored();
  return stored.blob() && SameEntry(stored, shard) && stored.differences().empty() &&
         CheckShard(stored).ok() && ShardBytes(stored) == total && total > 0 &&
         stored.digest().size() == sizeof(Digest) && difference.from().size() == sizeof(Digest) &&
         difference.to().size() == sizeof(Digest);
}

}  // namespace

int FirstDifferenceAfter(const v1::Shard& shard, const std::string& version) {
  if (version == ContentDigest(shard)) return shard.differences_size();
  int first = shard.differences_size() - 1;
  while (first >= 0 && shard.differences(first).from() != version) --first;
  return first;
}

v1::Shard BlobFor(const v1::Shard& shard, uint64_t bytes) {
  v1::Shard blob;
  blob.set_name(shard.name());
  if (shard.has_rank()) blob.set_rank(shard.rank());
  blob.set_blob(true);
  blob.set_dtype("U8");
  blob.add_shape(static_cast<int64_t>(bytes));
  blob.add_offset(0);
  blob.add_size(static_cast<int64_t>(bytes));
  return blob;
}

absl::Status CheckChain(const v1::Shard& shard) {
  if (shard.differences().empty()) return absl::OkStatus();
  bool sound = shard.differences_size() <= kMaxDifferences &&
               FirstDifferenceAfter(shard, shard.digest()) >= 0;
  const std::string* version = &shard.differences(0).from();
  for (const v1::Difference& difference : shard.differences()) {
    sound = sound && difference.from() == *version && FitsShard(difference, shard);
    version = &difference.to();
  }
  if (sound) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "the differences of ", NameOf(shard), " do not fit it");
}

}  // namespace ckptd
