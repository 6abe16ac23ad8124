// A run's latest checkpoint, as something for the next save to refer to rather than send again.
#ifndef CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_
#define CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "ckptd/manifest.pb.h"
#include "common/digest.h"
#include "common/layout/extents.h"
#include "common/status.h"
#include "server/catalog/manifest.h"

namespace ckptd::server {

// Not thread-safe.
class PreviousCheckpoint {
 public:
  struct Stored {
    PackReads reads;  // Of its packs.
    std::vector<Digest> digests;
  };
  // A pack that is under half in use is left behind, but not by a chain, which soon ends anyway.
  enum class Packs { kHalfInUse, kAny };

  // Fails for a pack, by its place in the root, that has failed a check.
  using Sound = std::function<absl::Status(uint32_t pack)>;

  // `present` is by pack. Those that were written longer than `max_age` ago are not referred to,
  // since they may have rotted.
  PreviousCheckpoint(Manifest manifest, std::vector<bool> present, Sound sound,
                     absl::Duration max_age);

  // Whether it stores these bytes, fit to refer to or not.
  bool Has(const Digest& digest) const { return shards_.contains(digest); }
  // Nothing, unless it has them, in packs that are sound and recent.
  std::optional<Stored> Find(const Digest& digest, uint64_t bytes, Packs packs) const;
  // Its shard with differences that has this content digest, or null.
  const v1::Shard* ChainOf(const std::string& content) const;

  // What it stores in the place of this shard, if that has several blocks.
  std::optional<Stored> AtPlaceOf(const v1::Shard& shard) const;
  // The digests of those blocks, with kNoDigest for each that is not fit to refer to.
  std::vector<Digest> UsableBlocksAt(const v1::Shard& shard) const;

  const v1::PackRef& ref(uint32_t pack) const { return manifest_.root().packs(pack); }
  absl::Status Check(uint32_t pack) const { return sound_(pack); }

 private:
  struct Part {
    std::vector<std::pair<Digest, PackReads>> layers;
    std::vector<std::pair<std::string, Digest>> places;
    std::shared_ptr<const v1::Part> with_chains;
  };

  void ReadPart(int index);
  bool IsFit(uint32_t pack, Packs packs) const;
  std::optional<Stored> WithDigests(const Digest& digest, uint64_t bytes) const;

  const Manifest manifest_;
  const Sound sound_;
  std::vector<bool> recent_;  // By pack, and false for one that is not present.
  std::vector<Part> parts_;
  absl::flat_hash_map<Digest, const PackReads*> shards_;
  absl::flat_hash_map<absl::string_view, Digest> places_;
  absl::flat_hash_map<absl::string_view, const v1::Shard*> chains_;
  std::vector<Digest> digests_;  // All, or none. Chains would take thousands of small reads.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_
