#include "server/catalog/previous_checkpoint.h"

#include <utility>

#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/parallel.h"

namespace ckptd::server {
PreviousCheckpoint::PreviousCheckpoint(Manifest manifest, std::vector<bool> present, Sound sound,
                                       absl::Duration max_age)
    : manifest_(std::move(manifest)), sound_(std::move(sound)), fit_(std::move(present)) {
  for (uint32_t index = 0; index < fit_.size(); ++index) {
    const v1::PackRef& pack = ref(index);
    const bool sparse = 2 * RoundUp(pack.used_bytes(), kDiskAlignment) < pack.length();
    const absl::Duration age = absl::Now() - absl::FromUnixMillis(pack.written_unix_ms());
    if (sparse || absl::AbsDuration(age) >= max_age) fit_[index] = false;
  }
  parts_.resize(manifest_.root().parts_size());
  InParallel(parts_.size(), 1, [this](size_t index, size_t /*end*/) {
    const auto part = manifest_.ReadPart(static_cast<int>(index));
    if (!part.ok()) return absl::OkStatus();  // Its shards are sent again.
    parts_[index].reserve((*part)->shards_size());
    for (const v1::Shard& shard : (*part)->shards())
      parts_[index].emplace_back(DigestFrom(shard.digest()), ReadsOf(shard));
    return absl::OkStatus();
  }).IgnoreError();
  size_t count = 0;
  for (const auto& part : parts_) count += part.size();
  shards_.reserve(count);
  for (const auto& part : parts_) {
    for (const auto& [digest, reads] : part) shards_.try_emplace(digest, &reads);
  }
}

std::optional<PreviousCheckpoint::Stored> PreviousCheckpoint::Find(const Digest& digest,
                                                                   uint64_t bytes) const {
  const auto found = shards_.find(digest);
  if (found == shards_.end()) return std::nullopt;
  const PackReads& reads = *found->second;
  if (reads.empty() || reads.back().bytes.end != bytes) return std::nullopt;
  for (const PackRead& read : reads) {
    if (read.pack >= fit_.size() || !fit_[read.pack] || !Check(read.pack).ok()) return std::nullopt;
  }
  absl::StatusOr<std::vector<Digest>> digests =
      manifest_.ReadShardDigests(reads[0].first_block, bytes, AsBytes(digest));
  if (!digests.ok()) return std::nullopt;
  return Stored{reads, *std::move(digests)};
}

}  // namespace ckptd::server
