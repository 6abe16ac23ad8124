// A run's latest checkpoint, as something for the next save to refer to rather than send again.
#ifndef CKPTD_SERVER_CATALOG_BASE_H_
#define CKPTD_SERVER_CATALOG_BASE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "ckptd/manifest.pb.h"
#include "common/digest.h"
#include "server/catalog/manifest.h"
#include "server/catalog/reader.h"

namespace ckptd::server {

// It holds the packs, so it outlasts the checkpoint's removal. Not thread-safe.
class Base {
 public:
  struct Stored {
    std::vector<v1::Extent> extents;  // In the base's packs.
    std::vector<Digest> digests;
  };

  // Packs that were written longer than `max_age` ago are not referred to, since they may have
  // rotted.
  Base(Manifest manifest, PackHolds holds, Packs& packs, absl::Duration max_age);

  // Whether it has a shard with these bytes, fit to refer to or not.
  bool Has(const std::string& digest) const { return shards_.contains(digest); }
  // Nothing, unless it has them, in packs that are sound, recent and at least half in use.
  std::optional<Stored> Find(const std::string& digest, uint64_t bytes) const;

  const v1::PackRef& ref(uint32_t pack) const { return manifest_.root().packs(pack); }
  const Pack& pack(uint32_t pack) const { return *holds_[pack]; }

 private:
  struct Shard {
    uint64_t first_block;
    std::vector<v1::Extent> extents;
  };

  const Manifest manifest_;
  const PackHolds holds_;
  std::vector<bool> fit_;  // By pack.
  absl::flat_hash_map<std::string, Shard> shards_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_BASE_H_
