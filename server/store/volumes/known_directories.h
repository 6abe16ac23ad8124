// A host's memory of which paths have held a store, and on which file systems. It is kept outside
// the data directories, since an unmounted disk looks just like an empty directory.
#ifndef CKPTD_SERVER_STORE_VOLUMES_KNOWN_DIRECTORIES_H_
#define CKPTD_SERVER_STORE_VOLUMES_KNOWN_DIRECTORIES_H_

#include <string>
#include <utility>
#include <vector>

#include "ckptd/manifest.pb.h"
#include "common/status.h"
#include "server/store/disk/disk.h"
#include "server/store/volumes/roster.h"

namespace ckptd::server {

// That of systemd's StateDirectory, or else the user's.
std::string DefaultStateDirectory();

// One file for each path, so several servers may share the state directory.
class KnownDirectories {
 public:
  KnownDirectories(Disk& disk, std::string state_directory)
      : disk_(disk), directory_(std::move(state_directory) + "/directories") {}

  // Unavailable if one of the paths held another store, on a file system that is not there now.
  // `store` is the id of the one that they hold, or empty if they hold none.
  absl::Status Check(const std::vector<std::string>& paths, const std::string& store) const;
  // For a path that holds no store, and need not exist: Unavailable if it held one under a mount
  // point that is gone. Unlike Check it allows another disk there, since a cluster's hosts often
  // share a home directory, and each have a disk of their own at one path.
  absl::Status CheckStillMounted(const std::string& path) const;
  // Unavailable if the store has gone on since this roster was its newest.
  absl::Status CheckNotBehind(const std::vector<std::string>& paths, const Roster& roster) const;
  // Durably. It may leave out a path on the root file system, which cannot be unmounted.
  absl::Status Remember(const std::vector<std::string>& paths, const Roster& roster) const;
  // For paths whose disks are away or have left, which it goes on remembering.
  void Update(const std::vector<std::string>& paths, const Roster& roster) const;

 private:
  std::string FileFor(const std::string& path) const;
  absl::Status Write(const std::string& file, const v1::KnownDirectory& place) const;

  Disk& disk_;
  const std::string directory_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_KNOWN_DIRECTORIES_H_
