// Shards that are stored as a base and a chain of differences.
#ifndef CKPTD_COMMON_LAYOUT_CHAINS_H_
#define CKPTD_COMMON_LAYOUT_CHAINS_H_

#include <cstdint>
#include <string>

#include "ckptd/manifest.pb.h"
#include "common/status.h"

namespace ckptd {

inline constexpr int kMaxDifferences = 32;
// The differences of a shard take at most one part in so many of its size.
inline constexpr uint64_t kShardToDifferences = 4;

// What identifies the bytes that were saved, however they are stored.
inline const std::string& ContentDigest(const v1::Shard& shard) {
  return shard.differences().empty() ? shard.digest() : shard.differences().rbegin()->to();
}

// Whether a load needs none of its differences.
inline bool IsItsBase(const v1::Shard& shard) { return ContentDigest(shard) == shard.digest(); }

// The first difference to apply to this version of the shard. It is their number if that is the
// saved version, and -1 if the chain does not have it.
int FirstDifferenceAfter(const v1::Shard& shard, const std::string& version);

// Checks that the differences follow one another from the base, and fit the shard.
absl::Status CheckChain(const v1::Shard& shard);

// What describes the stored bytes of one of the shard's differences, but for their digest.
v1::Shard BlobFor(const v1::Shard& shard, uint64_t bytes);

// A shard's layer 0 is its base, and layer N is the stored bytes of its difference N - 1.
inline int LayerCount(const v1::Shard& shard) { return 1 + shard.differences_size(); }
inline const v1::Shard& LayerOf(const v1::Shard& shard, int layer) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): every layer is part of the shard.
  return layer == 0 ? shard : shard.differences(layer - 1).stored();
}

// A get names a layer by the shard's place in the manifest, and the layer above these bits.
inline constexpr int kShardNumberBits = 48;
constexpr uint64_t LayerNumber(uint64_t shard, uint64_t layer) {
  return shard | layer << kShardNumberBits;
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_CHAINS_H_
