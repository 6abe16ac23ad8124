// One reader's view of a committed checkpoint.
#ifndef CKPTD_SERVER_CATALOG_CHECKPOINT_READER_H_
#define CKPTD_SERVER_CATALOG_CHECKPOINT_READER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "server/catalog/manifest.h"
#include "server/store/packs/pack_store.h"
#include "server/store/packs/read_cache.h"

namespace ckptd::server {

// Holds the manifest open and the packs in place, so it outlasts the checkpoint's removal. Its
// caches are bounded. Thread-safe.
class CheckpointReader {
 public:
  // The parsed parts of a manifest, which its readers share.
  struct Parts {
    // Each has a lock of its own, so that several are parsed at once, and none twice.
    struct One {
      absl::Mutex mutex;
      std::shared_ptr<const v1::Part> part ABSL_GUARDED_BY(mutex);
    };

    absl::Mutex mutex;
    std::map<int, std::shared_ptr<One>> by_index ABSL_GUARDED_BY(mutex);
  };

  // The part that was last used, which spares a run of look-ups the locks.
  struct Cursor {
    std::shared_ptr<const v1::Part> part;
    uint64_t first = 0;  // The place of its first shard.
  };

  // `holds` has the packs in the order of the manifest's root. Those that are other nodes' are
  // null.
  CheckpointReader(Manifest manifest, PackStore& packs, ReadCache& cache,
                   std::shared_ptr<const PackHolds> holds, std::shared_ptr<Parts> parts);

  const Manifest& manifest() const { return manifest_; }

  // Before it is used: a pack is read only if it has been brought back from the archive.
  void ReadOnlyIf(std::function<bool(uint32_t pack)> is_back) { is_back_ = std::move(is_back); }

  absl::Status ReadPage(const v1::ReadManifestRequest& request, v1::ReadManifestReply& reply);
  // By its place in the manifest, or a layer by its LayerNumber.
  absl::StatusOr<std::shared_ptr<const v1::Shard>> ShardAt(uint64_t number);
  // The shard lasts until the cursor is used again.
  absl::StatusOr<const v1::Shard*> ShardAt(uint64_t number, Cursor& cursor);
  bool IsElsewhere(uint32_t pack) const {
    return pack < holds_->size() && (*holds_)[pack] == nullptr;
  }
  // With `shared`, the file is for reading just that range, which other readers may want too.
  absl::StatusOr<std::shared_ptr<File>> OpenPack(uint32_t index, std::optional<Range> shared = {});
  // Of a pack that OpenPack has opened.
  const Id& PackId(uint32_t index) const { return (*holds_)[index]->id; }
  // Null while the checkpoint has no other reader.
  std::shared_ptr<BlockCache> SharedBlocks();
  // Unavailable if it is the pack's whole disk that fails.
  absl::Status Explain(uint32_t index, const absl::Status& failure);
  // Some of the pack could not be read, or was wrong.
  void Suspect(uint32_t index);
  // Bytes of this very checkpoint could not be read, or were wrong.
  void NoteDamage() { found_damage_ = true; }
  bool found_damage() const { return found_damage_; }

 private:
  int PartOf(uint64_t number) const;
  absl::StatusOr<Cursor> CursorAt(uint64_t number);
  absl::Status ReadDigests(const v1::ReadManifestRequest& request, v1::ReadManifestReply& reply);
  absl::Status ReadParts(uint64_t cursor, v1::ReadManifestReply& reply) const;

  const Manifest manifest_;
  PackStore& packs_;
  ReadCache& cache_;
  const std::shared_ptr<ReadCache::ReaderState> cache_state_ =
      std::make_shared<ReadCache::ReaderState>();
  const std::shared_ptr<const PackHolds> holds_;
  const std::shared_ptr<Parts> parts_;
  std::vector<uint64_t> part_starts_ = {0};  // Ends with the number of shards.
  std::function<bool(uint32_t pack)> is_back_;
  std::atomic<bool> found_damage_ = false;

  absl::Mutex mutex_;
  std::map<std::pair<uint32_t, Disk::Mode>, std::shared_ptr<File>> files_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<BlockCache> blocks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CHECKPOINT_READER_H_
