// Reading the Shard messages that ranks declare and manifests hold.
#ifndef CKPTD_COMMON_LAYOUT_SHARD_H_
#define CKPTD_COMMON_LAYOUT_SHARD_H_

#include <cstdint>
#include <string>
#include <utility>

#include "ckptd/manifest.pb.h"
#include "common/layout/box.h"
#include "common/status.h"

namespace ckptd {

inline constexpr int32_t kShared = -1;

// What identifies a tensor or blob within a checkpoint: its name, and its rank or kShared.
using EntryKey = std::pair<std::string, int32_t>;

inline int32_t RankOf(const v1::Shard& shard) { return shard.has_rank() ? shard.rank() : kShared; }
inline EntryKey KeyOf(const v1::Shard& shard) { return {shard.name(), RankOf(shard)}; }
inline bool SameEntry(const v1::Shard& a, const v1::Shard& b) {
  return RankOf(a) == RankOf(b) && a.name() == b.name();
}
Shape ShapeOf(const v1::Shard& shard);
Box BoxOf(const v1::Shard& shard);
// Equal for the shards of two checkpoints that are the same part of the same tensor.
std::string PlaceOf(const v1::Shard& shard);

// Such as `"w"` or `"rng" of rank 3`.
std::string NameOf(const v1::Shard& shard);
// Such as `BF16 [4096, 4096]` or `a blob of 12 bytes`.
std::string TypeOf(const v1::Shard& shard);
// Whether they agree on what TypeOf shows.
bool SameType(const v1::Shard& a, const v1::Shard& b);

// Checks the name, dtype and geometry. The error names the shard.
absl::Status CheckShard(const v1::Shard& shard);

// Of a shard that passed CheckShard.
uint64_t ShardBytes(const v1::Shard& shard);
uint64_t EntryBytes(const v1::Shard& shard);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_SHARD_H_
