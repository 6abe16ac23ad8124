// A run's latest checkpoint, as something for the next save to refer to rather than send again.
#ifndef CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_
#define CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_

#include <cstdint>
#include <functional>
#include <optional>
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

  // Fails for a pack, by its place in the root, that has failed a check.
  using Sound = std::function<absl::Status(uint32_t pack)>;

  // `present` is by pack. Those that were written longer than `max_age` ago are not referred to,
  // since they may have rotted.
  PreviousCheckpoint(Manifest manifest, std::vector<bool> present, Sound sound,
                     absl::Duration max_age);

  // Whether it has a shard with these bytes, fit to refer to or not.
  bool Has(const Digest& digest) const { return shards_.contains(digest); }
  // Nothing, unless it has them, in packs that are sound, recent and at least half in use.
  std::optional<Stored> Find(const Digest& digest, uint64_t bytes) const;

  const v1::PackRef& ref(uint32_t pack) const { return manifest_.root().packs(pack); }
  absl::Status Check(uint32_t pack) const { return sound_(pack); }

 private:
  const Manifest manifest_;
  const Sound sound_;
  std::vector<bool> fit_;                                         // By pack.
  std::vector<std::vector<std::pair<Digest, PackReads>>> parts_;  // Their shards.
  absl::flat_hash_map<Digest, const PackReads*> shards_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_PREVIOUS_CHECKPOINT_H_
