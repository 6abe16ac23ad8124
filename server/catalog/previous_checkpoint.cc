#include "server/catalog/previous_checkpoint.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/time/clock.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/parallel.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kMostDigestsKept = 32 * kMiB / sizeof(Digest);
// A shard that is in more pieces is sent whole, so that it stays quick to read.
constexpr size_t kMostExtentsToPatch = 16384;

bool HasSeveralBlocks(const v1::Shard& shard) {
  const uint64_t bytes = ShardBytes(shard);
  return bytes > kBlockBytes && bytes <= kMaxPatchedShardBytes;
}

}  // namespace

PreviousCheckpoint::PreviousCheckpoint(Manifest manifest, std::vector<bool> present, Sound sound,
                                       absl::Duration max_age)
    : manifest_(std::move(manifest)), sound_(std::move(sound)), recent_(std::move(present)) {
  for (uint32_t index = 0; index < recent_.size(); ++index) {
    const absl::Duration age = absl::Now() - absl::FromUnixMillis(ref(index).written_unix_ms());
    if (absl::AbsDuration(age) >= max_age) recent_[index] = false;
  }
  parts_.resize(manifest_.root().parts_size());
  InParallel(parts_.size(), 1, [this](size_t index, size_t /*end*/) {
    ReadPart(static_cast<int>(index));
    return absl::OkStatus();
  }).IgnoreError();
  size_t count = 0;
  for (const Part& part : parts_) count += part.layers.size();
  shards_.reserve(count);
  for (const Part& part : parts_) {
    for (const auto& [digest, reads] : part.layers) shards_.try_emplace(digest, &reads);
    places_.insert(part.places.begin(), part.places.end());
    if (part.with_chains == nullptr) continue;
    for (const v1::Shard& shard : part.with_chains->shards()) {
      if (!shard.differences().empty()) chains_.try_emplace(ContentDigest(shard), &shard);
    }
  }
  if (!chains_.empty() && manifest_.root().blocks() <= kMostDigestsKept)
    digests_ = manifest_.ReadDigests(0, manifest_.root().blocks()).value_or(std::vector<Digest>());
}

void PreviousCheckpoint::ReadPart(int index) {
  const auto read = manifest_.ReadPart(index);
  if (!read.ok()) return;  // Its shards are sent again.
  Part& part = parts_[index];
  part.layers.reserve((*read)->shards_size());
  for (const v1::Shard& shard : (*read)->shards()) {
    for (int at = 0; at < LayerCount(shard); ++at) {
      const v1::Shard& layer = LayerOf(shard, at);
      part.layers.emplace_back(DigestFrom(layer.digest()), ReadsOf(layer));
    }
    if (HasSeveralBlocks(shard))
      part.places.emplace_back(PlaceOf(shard), DigestFrom(shard.digest()));
    if (!shard.differences().empty()) part.with_chains = *read;
  }
}

bool PreviousCheckpoint::IsFit(uint32_t pack, Packs packs) const {
  return pack < recent_.size() && recent_[pack] && Check(pack).ok() &&
         (packs == Packs::kAny ||
          2 * RoundUp(ref(pack).used_bytes(), kDiskAlignment) >= ref(pack).length());
}

std::optional<PreviousCheckpoint::Stored> PreviousCheckpoint::WithDigests(const Digest& digest,
                                                                          uint64_t bytes) const {
  const PackReads& reads = *shards_.at(digest);
  if (reads.empty() || reads.back().bytes.end != bytes) return std::nullopt;
  const uint64_t first = reads[0].first_block;
  if (first < digests_.size() && BlockCount(bytes) <= digests_.size() - first) {
    const auto kept = std::span(digests_).subspan(first, BlockCount(bytes));
    if (ShardDigest(kept) == digest) return Stored{reads, {kept.begin(), kept.end()}};
  }
  auto digests = manifest_.ReadShardDigests(first, bytes, AsBytes(digest));
  if (!digests.ok()) return std::nullopt;
  return Stored{reads, *std::move(digests)};
}

std::optional<PreviousCheckpoint::Stored> PreviousCheckpoint::Find(const Digest& digest,
                                                                   uint64_t bytes,
                                                                   Packs packs) const {
  const auto found = shards_.find(digest);
  const auto is_fit = [&](const PackRead& read) { return IsFit(read.pack, packs); };
  if (found == shards_.end() || !std::ranges::all_of(*found->second, is_fit)) return std::nullopt;
  return WithDigests(digest, bytes);
}

const v1::Shard* PreviousCheckpoint::ChainOf(const std::string& content) const {
  const auto found = chains_.find(content);
  return found == chains_.end() ? nullptr : found->second;
}

std::optional<PreviousCheckpoint::Stored> PreviousCheckpoint::AtPlaceOf(
    const v1::Shard& shard) const {
  const auto found = HasSeveralBlocks(shard) ? places_.find(PlaceOf(shard)) : places_.end();
  return found == places_.end() ? std::nullopt : WithDigests(found->second, ShardBytes(shard));
}

std::vector<Digest> PreviousCheckpoint::UsableBlocksAt(const v1::Shard& shard) const {
  std::optional<Stored> stored = AtPlaceOf(shard);
  if (!stored || stored->reads.size() > kMostExtentsToPatch) return {};
  for (const PackRead& read : stored->reads) {
    if (IsFit(read.pack, Packs::kHalfInUse)) continue;
    std::fill_n(&stored->digests[read.bytes.begin / kBlockBytes], BlockCount(read.bytes.length()),
                kNoDigest);
  }
  return std::move(stored->digests);
}

}  // namespace ckptd::server
