// A path that may be a data directory: what it holds, and the locks that make it this server's.
#ifndef CKPTD_SERVER_STORE_VOLUMES_CANDIDATE_H_
#define CKPTD_SERVER_STORE_VOLUMES_CANDIDATE_H_

#include <memory>
#include <string>
#include <vector>

#include "common/status.h"
#include "server/store/disk/disk.h"
#include "server/store/volumes/roster.h"

namespace ckptd::server {

inline constexpr char kNewIdentityFile[] = "ckptd.json.new";

// Whether a directory counts as empty if it has only files that are no part of a store.
enum class OtherFiles { kRefused, kAllowed };

struct Candidate {
  // Fails only if another has locked it, or it is of a newer format.
  static absl::StatusOr<Candidate> At(Disk& disk, const std::string& path);

  bool Has(const char* name) const;
  std::string Join(const std::string& name) const { return path + "/" + name; }
  // For one with no identity.
  absl::Status CheckEmpty(Disk& disk, OtherFiles others) const;
  // Fails unless its identity says that it is this member, and agrees with the roster.
  absl::Status CheckIs(const Roster& of_store, int index) const;
  // Gives its identity its final name, and makes that durable.
  absl::Status Settle(Disk& disk);

  std::string path;
  absl::Status listed;
  std::vector<std::string> names;
  absl::StatusOr<Roster> roster = absl::NotFoundError("it has left the store");
  std::unique_ptr<Disk::Lock> directory_lock;
  std::unique_ptr<Disk::Lock> identity_lock;
};

absl::Status Diverged(const std::string& path, const std::string& other);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_CANDIDATE_H_
