// Start-up: from the paths that ckptd was given to the directories of one store.
#ifndef CKPTD_SERVER_STORE_VOLUMES_DISCOVERY_H_
#define CKPTD_SERVER_STORE_VOLUMES_DISCOVERY_H_

#include <optional>
#include <string>
#include <vector>

#include "server/store/volumes/candidate.h"
#include "server/store/volumes/known_directories.h"

namespace ckptd::server {

struct DiscoveryOptions {
  std::optional<KnownDirectories> known;
  bool new_store = false;  // Whatever that says.
  OtherFiles others = OtherFiles::kRefused;
};

struct Discovered {
  Roster roster;
  // By index. One that is away has an error for its roster, and one that has left has no path.
  std::vector<Candidate> members;
};

// Makes a new store only if every directory is empty, and otherwise changes nothing. The order of
// `paths` does not matter. They may be out of date: a directory that was added since is looked for
// where it last was, and one that has left is passed over.
absl::StatusOr<Discovered> Discover(Disk& disk, const std::vector<std::string>& paths,
                                    const DiscoveryOptions& options);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_DISCOVERY_H_
