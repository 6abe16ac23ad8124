// Reading a single server's manifest directory at start-up.
#ifndef CKPTD_SERVER_CATALOG_RECOVERY_H_
#define CKPTD_SERVER_CATALOG_RECOVERY_H_

#include <string>
#include <vector>

#include "server/catalog/records.h"
#include "server/store/disk.h"

namespace ckptd::server {

struct Recovered {
  Runs runs;
  std::vector<std::string> leftovers;  // Temporary files, and pins of nothing.
};

// Changes nothing. A damaged manifest holds every pack, since any could be its own. Fails if a
// manifest needs a newer ckptd.
absl::StatusOr<Recovered> ReadRecords(Disk& disk, const std::string& directory, Packs& packs);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_RECOVERY_H_
