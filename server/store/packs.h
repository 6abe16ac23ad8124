// Which packs exist, where they are, and who still needs them.
#ifndef CKPTD_SERVER_STORE_PACKS_H_
#define CKPTD_SERVER_STORE_PACKS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/id.h"
#include "server/store/disk.h"

namespace ckptd::server {

struct Pack {
  Id id;
  std::string path;  // Empty if no data directory has it.
};

// While any hold on a pack exists, the pack is not deleted. Manifests, open saves and readers all
// keep holds. Dropping one deletes nothing by itself, so shutting down cannot.
using PackHold = std::shared_ptr<const Pack>;

// Thread-safe.
class Packs {
 public:
  struct NewPack {
    PackHold hold;
    std::shared_ptr<File> file;
    uint64_t capacity;
  };

  static absl::StatusOr<std::unique_ptr<Packs>> Open(Disk& disk,
                                                     std::vector<std::string> directories);

  size_t directory_count() const { return directories_.size(); }

  // Preallocates `wanted` bytes, or as little as `needed` on a disk that is nearly full. A reserve
  // is always left for manifests, pins and removals.
  absl::StatusOr<NewPack> Create(size_t directory, uint64_t needed, uint64_t wanted);
  absl::Status SyncDirectory(size_t directory);

  PackHold Hold(const Id& id);
  std::vector<PackHold> HoldAll();
  absl::StatusOr<std::shared_ptr<File>> OpenForReading(const Pack& pack);

  // Deletes every pack that nobody holds. One that cannot be deleted is tried again next time.
  void Collect();

 private:
  Packs(Disk& disk, std::vector<std::string> directories)
      : disk_(disk), directories_(std::move(directories)) {}

  Disk& disk_;
  const std::vector<std::string> directories_;
  absl::Mutex collecting_;  // So that the space is free when any Collect returns.
  absl::Mutex mutex_;
  std::map<Id, PackHold> packs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_H_
