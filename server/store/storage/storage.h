// A server's directories and their packs, kept in step while disks are added, retired and lost.
#ifndef CKPTD_SERVER_STORE_STORAGE_STORAGE_H_
#define CKPTD_SERVER_STORE_STORAGE_STORAGE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "server/store/packs/pack_store.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {

// Thread-safe.
class Storage {
 public:
  struct Options {
    DiscoveryOptions discovery;
    std::map<std::string, uint64_t> quotas;  // By prefix.
    Clock clock = SteadyNow;
  };

  static absl::StatusOr<std::unique_ptr<Storage>> Open(Disk& disk,
                                                       const std::vector<std::string>& paths,
                                                       Options options);

  Directories& directories() { return *directories_; }
  PackStore& packs() { return *packs_; }

  // The rest is for when the catalog has taken its holds.

  // Notices disks that have gone or come back, and sees that two have the manifests. Call it often.
  void Check();
  // Moves the packs off the disks that are retiring, while `go_on`. Call it often.
  void MovePacks(const std::function<bool()>& go_on);

  // It also has one that is retiring or failing take packs again.
  absl::Status Add(const std::string& path);
  absl::Status Retire(const std::string& path);
  absl::Status Forget(const std::string& path);

  absl::StatusOr<Directory> Find(const std::string& path) const;
  std::vector<v1::InspectReply::Disk> Describe();

 private:
  Storage(Disk& disk, std::unique_ptr<Directories> directories, Clock clock)
      : disk_(disk), directories_(std::move(directories)), clock_(std::move(clock)) {}

  bool IsSound(const Directory& directory) const;
  // It is sound, and is not retiring.
  bool Stays(const Directory& directory) const;

  absl::Status SetAway(const Directory& directory, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  void TakeBack(const Directory& directory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  void NoticeChanges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  std::optional<Directory> NextForManifests() const;
  absl::Status PlaceManifests() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  absl::Status FinishRetiring(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  // Logs it if it is new, and puts the next try off. An OK status ends the trouble.
  void NoteTrouble(int index, const absl::Status& why);
  bool IsDue(int index);
  bool CannotBeRead(int index);

  struct Trouble {
    std::string why;
    absl::Time next_try;
    bool is_own;  // The fault is this disk's, and not a want of room on the others.
  };

  Disk& disk_;
  const std::unique_ptr<Directories> directories_;
  const Clock clock_;
  std::unique_ptr<PackStore> packs_;
  absl::Mutex changing_;
  absl::Time next_copy_ ABSL_GUARDED_BY(changing_) = absl::InfinitePast();  // Of the manifests.
  std::set<int> cleared_ ABSL_GUARDED_BY(changing_);  // They have none that are out of date.
  absl::Mutex mutex_;
  std::map<int, Trouble> troubles_ ABSL_GUARDED_BY(mutex_);  // With retiring, or with manifests.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_STORAGE_STORAGE_H_
