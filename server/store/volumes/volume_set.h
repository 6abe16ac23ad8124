// The directories that hold a store's packs, one on each disk. They can come and go while it runs.
#ifndef CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_
#define CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

struct Volume {
  std::string directory;
  size_t files_at_once;  // How many files it takes to write there at full speed.
};

// It stays valid after its volume has left the set.
using VolumeRef = std::shared_ptr<const Volume>;

// Thread-safe.
class VolumeSet {
 public:
  explicit VolumeSet(Disk& disk) : disk_(disk) {}

  absl::StatusOr<VolumeRef> Add(const std::string& directory);
  // The last one stays. No file is touched.
  absl::StatusOr<VolumeRef> Remove(const std::string& directory);

  // As they are now.
  std::vector<VolumeRef> list() const;
  bool Has(const VolumeRef& volume) const;
  // Whether some are on tmpfs, which alone takes several files at once.
  bool in_memory() const;

  // The volume's free bytes, less a reserve for manifests, pins and removals. ResourceExhausted if
  // that is not `needed`.
  absl::StatusOr<uint64_t> UsableBytes(const Volume& volume, uint64_t needed) const;
  absl::StatusOr<uint64_t> LeastFreeBytes() const;
  // Volumes that share a disk each count it.
  absl::StatusOr<uint64_t> TotalFreeBytes() const;
  VolumeRef Emptiest() const;

  // Makes the names of its files durable.
  absl::Status Sync(const Volume& volume) const { return disk_.SyncDirectory(volume.directory); }
  absl::Status SyncAll() const;

 private:
  Disk& disk_;
  mutable absl::Mutex mutex_;
  std::vector<VolumeRef> volumes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_
