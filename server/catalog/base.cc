#include "server/catalog/base.h"

#include <utility>

#include "absl/time/clock.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

bool IsFit(const v1::PackRef& ref, const Pack& pack, Packs& packs, absl::Duration max_age) {
  const bool sparse = 2 * RoundUp(ref.used_bytes(), kDiskAlignment) < ref.length();
  const absl::Duration age = absl::Now() - absl::FromUnixMillis(ref.written_unix_ms());
  if (sparse || absl::AbsDuration(age) >= max_age) return false;
  const absl::StatusOr<std::shared_ptr<File>> file =
      packs.OpenForReading(pack, Disk::Mode::kDirect);
  return file.ok() && (*file)->Size().value_or(0) >= ref.length();
}

}  // namespace

Base::Base(Manifest manifest, PackHolds holds, Packs& packs, absl::Duration max_age)
    : manifest_(std::move(manifest)), holds_(std::move(holds)) {
  for (uint32_t index = 0; index < holds_.size(); ++index) {
    fit_.push_back(IsFit(ref(index), pack(index), packs, max_age));
  }
  for (int index = 0; index < manifest_.root().parts_size(); ++index) {
    const absl::StatusOr<std::shared_ptr<const v1::Part>> part = manifest_.ReadPart(index);
    if (!part.ok()) continue;  // Its shards are sent again.
    for (const v1::Shard& shard : (*part)->shards()) {
      shards_.try_emplace(shard.digest(), Shard{shard.first_block(),
                                                {shard.extents().begin(), shard.extents().end()}});
    }
  }
}

std::optional<Base::Stored> Base::Find(const std::string& digest, uint64_t bytes) const {
  const auto found = shards_.find(digest);
  if (found == shards_.end()) return std::nullopt;
  const Shard& shard = found->second;
  uint64_t length = 0;
  for (const v1::Extent& extent : shard.extents) {
    if (extent.pack() >= fit_.size() || !fit_[extent.pack()] || pack(extent.pack()).suspect) {
      return std::nullopt;
    }
    length += extent.length();
  }
  if (length != bytes) return std::nullopt;
  absl::StatusOr<std::vector<Digest>> digests =
      manifest_.ReadDigests(shard.first_block, BlockCount(bytes));
  if (!digests.ok() || ShardDigest(*digests) != digest) return std::nullopt;
  return Stored{shard.extents, *std::move(digests)};
}

}  // namespace ckptd::server
