// Reading a single server's manifest directory at start-up, and finding out what each pack is.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_
#define CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_

#include <map>
#include <string>

#include "server/catalog/records.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

struct Recovered {
  Runs runs;
  // By name: the files that are to be deleted, with the packs that they prove to be garbage.
  std::map<std::string, PackHolds> tombstones;
  PackHolds aside_packs;  // Those in use that manifests which are set aside use too.
};

// Deletes nothing. It takes back the packs that manifests name, and sets aside what it cannot
// explain. A damaged manifest holds the packs that it might use. If a manifest needs a newer ckptd,
// this fails and changes nothing.
absl::StatusOr<Recovered> Recover(Disk& disk, const std::string& directory, PackStore& packs);

// Before Recover. It removes the manifests that a rewind has listed, and was cut short of removing.
absl::Status FinishRewinds(Disk& disk, const std::string& directory);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_
