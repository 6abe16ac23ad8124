// The files that this node has, by stripe.
#ifndef CKPTD_SERVER_CLUSTER_NODE_LOCAL_STRIPES_H_
#define CKPTD_SERVER_CLUSTER_NODE_LOCAL_STRIPES_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ckptd/manifest.pb.h"
#include "common/status.h"
#include "server/store/packs/pack_store.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {

// It holds every pack, known to etcd or not, until it is told otherwise. Thread-safe.
class LocalStripes {
 public:
  // While it lives, nobody else works on the stripe's files.
  using StripeLock = std::shared_ptr<void>;

  LocalStripes(Directories& directories, PackStore& packs)
      : directory_(directories.manifests()), packs_(packs) {}

  // Before anything can collect packs.
  absl::Status Load();

  // Null if it is taken.
  StripeLock TryLock(const std::string& stripe);
  bool Has(const std::string& stripe);
  // Those that are not locked.
  std::vector<std::string> IdleStripes();
  std::vector<std::string> StripesOfManifests();

  // These need the stripe's lock.
  void Keep(PackHold pack);
  // Frees all of the stripe's packs that these holds do not cover.
  void Narrow(const std::string& stripe, std::vector<PackHold> holds);
  // Has `fill` write the manifest under another name, and then puts it durably in its place.
  absl::Status KeepManifest(const v1::Summary& summary,
                            const std::function<absl::Status(const std::shared_ptr<File>&)>& fill);
  // As a file beside the manifest, for the day that etcd is lost.
  absl::Status SetPinned(const v1::Summary& summary, bool pinned);
  // Durably. Unavailable while a reader has a pack.
  absl::Status Delete(const std::string& stripe);

  absl::StatusOr<std::shared_ptr<File>> OpenManifest(const std::string& stripe);
  // What the node's other disk has of it.
  std::vector<std::shared_ptr<File>> OpenOtherCopies(const std::string& stripe);
  // From that copy. Returns whether it is right now.
  bool MendManifest(const std::string& stripe);
  bool IsPinned(const std::string& stripe);

  // The manifest here has failed a check.
  void MarkSuspect(const std::string& stripe);
  bool IsSuspect(const std::string& stripe);
  // Changes whenever a file here has failed a check.
  uint64_t troubles() const { return suspects_ + packs_.troubles(); }

  // A write or a sync has failed, so the node takes no new copies for a while. Returns what the
  // save is to be told, which can go on without this node unless the disks are merely full.
  absl::Status MarkDiskFailed(const absl::Status& why);
  std::string disk_failure();

 private:
  struct Files {
    std::vector<PackHold> packs;
    std::set<Id> dropped;  // And perhaps not deleted yet.
    std::string manifest;
    std::string pin;
    bool suspect = false;
  };

  std::string PathOf(const std::string& name) const { return directory_.PathOf(name); }
  Files Snapshot(const std::string& stripe);
  absl::Status SyncAll();

  ManifestDirectory& directory_;
  PackStore& packs_;
  std::atomic<uint64_t> suspects_ = 0;
  absl::Mutex mutex_;
  std::map<std::string, Files> stripes_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> deleted_while_away_
      ABSL_GUARDED_BY(mutex_);  // A disk may have packs of them.
  std::set<std::string> locked_ ABSL_GUARDED_BY(mutex_);
  std::string disk_failure_ ABSL_GUARDED_BY(mutex_);
  absl::Time disk_failed_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_LOCAL_STRIPES_H_
