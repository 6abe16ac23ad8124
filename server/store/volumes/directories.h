// The data directories of an open store: which they are, which are there, and which have manifests.
//
// A change of the roster is durable once the directories with manifests have it. The others get it
// after those, if they can.
#ifndef CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_
#define CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/store/disk/disk.h"
#include "server/store/volumes/discovery.h"
#include "server/store/volumes/manifest_directory.h"

namespace ckptd::server {

struct Directory {
  std::string packs() const { return path + "/" + kPacksDirectory; }

  int index;
  std::string path;
  bool retiring;
  bool has_manifests;
  absl::Status away;  // Why it is.
};

// Thread-safe, but only one thread at a time may change a directory.
class Directories final : private ManifestDirectory::Copies {
 public:
  static absl::StatusOr<std::unique_ptr<Directories>> Open(Disk& disk,
                                                           const std::vector<std::string>& paths,
                                                           DiscoveryOptions options = {});

  // For a directory that has no identity: fails if it has other parts of a store.
  static absl::Status CheckCouldBeMade(Disk& disk, const std::string& path);

  const std::string& id() const { return id_; }
  ManifestDirectory& manifests() { return manifests_; }
  // Without those that have left.
  std::vector<Directory> list() const;

  // Of the file that a node of a cluster has beside its manifests, and a single server does not.
  std::vector<std::string> StampPaths() const;
  bool stamped() const { return stamped_; }
  // From now on they do not open without that file.
  absl::Status MarkClustered();

  // Records the paths of those that have moved.
  absl::Status RecordPaths();
  // Whether it is still there.
  absl::Status Examine(const Directory& directory) const;
  // It fails for the last that has manifests, as Leave and DropManifests do.
  absl::Status SetAway(int index, const absl::Status& why);
  // For one that is away.
  absl::Status TakeBack(int index);

  // It must be empty, or have left this store.
  absl::StatusOr<Directory> Add(const std::string& path);
  absl::Status SetRetiring(int index, bool retiring);
  absl::Status Leave(int index);

  absl::Status AddManifests(int index);
  absl::Status DropManifests(int index);
  // For one that has none: deletes those that are out of date.
  absl::Status ClearManifests(const Directory& directory);

 private:
  Directories(Disk& disk, Discovered found, std::optional<KnownDirectories> known)
      : disk_(disk),
        id_(found.roster.store()),
        known_(std::move(known)),
        roster_(std::move(found.roster)),
        members_(std::move(found.members)) {}

  absl::Status Load();
  std::vector<std::string> ListCopies() const override;
  absl::Status DropCopy(const std::string& copy, const absl::Status& why) override;

  Directory Describe(int index) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Drop(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // After a failure, a restart may find it changed or not.
  absl::Status Commit(Roster next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Write(Roster roster, int index, Candidate& member);
  absl::Status Remember() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(int index, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<int> Enrol(Candidate& joining) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Disk& disk_;
  const std::string id_;
  const std::optional<KnownDirectories> known_;
  bool stamped_ = false;
  ManifestDirectory manifests_{disk_, *this};
  mutable absl::Mutex mutex_;
  Roster roster_ ABSL_GUARDED_BY(mutex_);
  std::vector<Candidate> members_ ABSL_GUARDED_BY(mutex_);  // As in Discovered.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_
