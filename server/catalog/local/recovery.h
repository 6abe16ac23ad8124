// Reading a single server's manifest directory at start-up, and finding out what each pack is.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_
#define CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_

#include <map>
#include <set>
#include <string>

#include "server/catalog/manifest.h"
#include "server/catalog/records.h"
#include "server/store/volumes/manifest_directory.h"

namespace ckptd::server {

struct Recovered {
  struct Gone {
    v1::Summary summary;  // Perhaps with only the id.
    std::string entry;    // The name of the one that it has left, if any.
    bool archived = false;
  };

  Runs runs;
  // By name: the files that are to be deleted, with the packs that they prove to be garbage.
  std::map<std::string, PackHolds> tombstones;
  PackHolds aside_packs;  // Those in use that manifests which are set aside use too.
  std::set<std::string> aside_ids;
  std::map<std::string, Gone> removed;  // By the names of their tombstones.
};

// The name of the entry of the checkpoint that has this manifest, or this entry.
std::string EntryBeside(const std::string& name);

// What one copy gets wrong is read from the other.
absl::StatusOr<Manifest> OpenManifestIn(ManifestDirectory& directory, const std::string& name);

// Checks all of each copy, and replaces one that is wrong with one that is right.
void MendManifestIn(ManifestDirectory& directory, const std::string& name);

// Deletes nothing. It takes back the packs that manifests name, and sets aside what it cannot
// explain. A damaged manifest holds the packs that it might use. If a manifest needs a newer ckptd,
// this fails and changes nothing.
absl::StatusOr<Recovered> Recover(ManifestDirectory& directory, PackStore& packs,
                                  const std::string& store);

// Before Recover. It removes the manifests that a rewind has listed, and was cut short of removing.
absl::Status FinishRewinds(ManifestDirectory& directory);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_RECOVERY_H_
