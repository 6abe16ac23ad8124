// The data directories of one store: locked, and checked to belong together.
#ifndef CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_
#define CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/store/disk/disk.h"

namespace ckptd::server {

inline constexpr uint32_t kFormatVersion = 2;

class Directories {
 public:
  // Whether a directory counts as empty if it has only files that are no part of a store.
  enum class OtherFiles { kRefused, kAllowed };

  // Makes a new store only if every directory is empty. A directory that is missing, foreign,
  // listed twice or of a newer format is an error, and nothing is changed: were a disk left out,
  // its checkpoints would look like garbage. The order of `paths` does not matter.
  // `may_create` is asked before a new store is made, and can refuse that.
  static absl::StatusOr<Directories> Open(Disk& disk, const std::vector<std::string>& paths,
                                          const std::function<absl::Status()>& may_create = {},
                                          OtherFiles others = OtherFiles::kRefused);

  // For a directory that has no identity: fails if it has other parts of a store.
  static absl::Status CheckCouldBeMade(Disk& disk, const std::string& path);

  const std::string& id() const { return id_; }
  // Of the file that a node of a cluster has, and a single server does not.
  const std::string& stamp_path() const { return stamp_path_; }
  bool stamped() const { return stamped_; }
  // From now on they do not open without that file.
  absl::Status MarkClustered(Disk& disk) const;
  // By their index in the store.
  const std::vector<std::string>& paths() const { return paths_; }
  const std::string& manifests() const { return manifests_; }
  const std::vector<std::string>& packs() const { return packs_; }

 private:
  std::vector<std::unique_ptr<Disk::Lock>> locks_;
  std::string id_;
  std::vector<std::string> paths_;
  std::string stamp_path_;
  bool stamped_ = false;
  std::string manifests_;
  std::vector<std::string> packs_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_DIRECTORIES_H_
