// The directories that hold a store's packs, one on each disk. They can come and go while it runs.
#ifndef CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_
#define CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/status.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// After a pack's id. Start-up deletes such files.
inline constexpr char kPartialSuffix[] = ".partial";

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
  // Those that take new packs: the sound ones, and of those, retiring ones only as a last resort.
  std::vector<VolumeRef> Writable() const;
  bool IsWritable(const VolumeRef& volume) const;
  bool Has(const VolumeRef& volume) const;
  // Whether some are on tmpfs, which alone takes several files at once.
  bool in_memory() const;

  void SetRetiring(const std::string& directory, bool retiring);
  bool IsRetiring(const std::string& directory) const;

  // A directory with a trouble is not sound. It is *failing* if it is in the set, and else *away*.
  void SetTrouble(const std::string& directory, const std::string& text);
  void ClearTrouble(const std::string& directory);
  std::string TroubleOf(const std::string& directory) const;
  // Unavailable, with what to do, unless every directory is sound.
  absl::Status CheckAllSound() const;
  // Since the oldest of the troubles began. Zero with none.
  absl::Duration TroubledFor() const;
  uint64_t trouble_changes() const { return trouble_changes_; }
  // For the failure of one of its files: Unavailable if the whole disk is failing and another is
  // not, and otherwise the failure as it is.
  absl::Status Explain(const Volume& volume, const absl::Status& failure);
  // Those that have been failing for some minutes.
  void TryFailingAgain();

  // The volume's free bytes, less a reserve for manifests, pins and removals. ResourceExhausted if
  // that is not `needed`.
  absl::StatusOr<uint64_t> UsableBytes(const Volume& volume, uint64_t needed) const;
  // These four are of the writable volumes.
  absl::StatusOr<uint64_t> LeastFreeBytes() const;
  // Volumes that share a disk each count it.
  absl::StatusOr<uint64_t> TotalFreeBytes() const;
  uint64_t TotalSizeBytes() const;
  VolumeRef Emptiest() const;

  // Makes the names of its files durable.
  absl::Status Sync(const Volume& volume) const { return disk_.SyncDirectory(volume.directory); }
  // Those that are sound.
  absl::Status SyncAll() const;

 private:
  struct Trouble {
    std::string text;
    absl::Time since;
    absl::Time tried;
  };

  std::vector<VolumeRef> Sound() const;
  absl::StatusOr<std::vector<uint64_t>> FreeOfEach() const;
  absl::Status TryWriting(const Volume& volume) const;

  Disk& disk_;
  mutable absl::Mutex mutex_;
  std::vector<VolumeRef> volumes_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> retiring_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Trouble> troubles_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> trouble_changes_ = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_VOLUME_SET_H_
