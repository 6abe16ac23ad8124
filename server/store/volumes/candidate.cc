#include "server/store/volumes/candidate.h"

#include <algorithm>
#include <utility>

#include "common/names.h"
#include "common/text.h"

namespace ckptd::server {

absl::StatusOr<Candidate> Candidate::At(Disk& disk, const std::string& path) {
  Candidate one{.path = path, .listed = disk.List(path).status()};
  if (!one.listed.ok()) {
    one.roster = one.listed;
    return one;
  }
  ASSIGN_OR_RETURN(one.directory_lock, disk.LockDirectory(path));
  ASSIGN_OR_RETURN(one.names, disk.List(path));
  if (one.Has(kIdentityFile) || one.Has(kNewIdentityFile)) {
    one.roster =
        ReadRoster(disk, one.Join(one.Has(kIdentityFile) ? kIdentityFile : kNewIdentityFile));
  } else {
    one.roster =
        Error(Code::kUnavailable, path, " has no ", kIdentityFile, "; is its disk mounted?");
  }
  if (absl::IsUnimplemented(one.roster.status())) return one.roster.status();
  if (one.roster.ok() && one.Has(kIdentityFile)) {
    ASSIGN_OR_RETURN(one.identity_lock, disk.LockFile(one.Join(kIdentityFile)));
  }
  return one;
}

bool Candidate::Has(const char* name) const { return std::ranges::count(names, name) > 0; }

absl::Status Candidate::CheckEmpty(Disk& disk, OtherFiles others) const {
  RETURN_IF_ERROR(listed);
  for (const std::string& name : names) {
    if (name == "lost+found" || name == kNewIdentityFile) continue;
    if (name == kManifestsDirectory || name == kPacksDirectory) {
      ASSIGN_OR_RETURN(const std::vector<std::string> inside, disk.List(Join(name)));
      if (inside.empty()) continue;
    } else if (others == OtherFiles::kAllowed) {
      continue;
    }
    return Error(Code::kInvalidArgument, path, " is neither empty nor part of a store: it holds ",
                 Quote(name), " and no ", kIdentityFile);
  }
  return absl::OkStatus();
}

absl::Status Candidate::CheckIs(const Roster& of_store, int index) const {
  RETURN_IF_ERROR(roster.status());
  if (roster->store() != of_store.store())
    return Error(Code::kInvalidArgument, path, " belongs to another store");
  if (std::cmp_not_equal(roster->index(), index))
    return Error(Code::kInvalidArgument, path, " holds another of the store's directories");
  return HaveDiverged(*roster, of_store) ? Diverged(path, "the others") : absl::OkStatus();
}

absl::Status Candidate::Settle(Disk& disk) {
  if (!Has(kIdentityFile)) {
    RETURN_IF_ERROR(disk.Rename(Join(kNewIdentityFile), Join(kIdentityFile)));
    names.emplace_back(kIdentityFile);
    ASSIGN_OR_RETURN(identity_lock, disk.LockFile(Join(kIdentityFile)));
  }
  return disk.SyncDirectory(path);
}

absl::Status Diverged(const std::string& path, const std::string& other) {
  return Error(Code::kInvalidArgument, path, " and ", other,
               " have each served the store while the other was away, so their checkpoints "
               "differ; go on with one, and unmount or empty the other");
}

}  // namespace ckptd::server
