#include "server/store/volumes/directories.h"

#include <algorithm>
#include <map>

#include "common/log.h"
#include "common/names.h"
#include "server/store/disk/atomic_file.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {
namespace {

absl::Status CopyStamp(Disk& disk, const std::string& from, const std::string& to) {
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk.Open(from, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  ASSIGN_OR_RETURN(const std::string text, ReadString(*file, 0, size));
  return ReplaceFile(disk, to, text);
}

// What is at the path of one that has just been unmounted is not ours.
absl::Status CheckStillThere(Disk& disk, const Candidate& member) {
  return disk.Open(member.Join(kIdentityFile), Disk::Mode::kBuffered).status();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Directories>> Directories::Open(
    Disk& disk, const std::vector<std::string>& paths, DiscoveryOptions options) {
  ASSIGN_OR_RETURN(Discovered found, Discover(disk, paths, options));
  std::unique_ptr<Directories> opened(
      new Directories(disk, std::move(found), std::move(options.known)));
  RETURN_IF_ERROR(opened->Load());
  RETURN_IF_ERROR(opened->manifests_.Reconcile());
  return opened;
}

absl::Status Directories::Load() {
  const absl::MutexLock lock(&mutex_);
  std::map<int, absl::Status> failing;
  bool any_manifests = false;
  for (int index = 0; index < roster_.members_size(); ++index) {
    Candidate& member = members_[index];
    if (!member.roster.ok()) continue;
    absl::Status status = member.Settle(disk_);
    if (status.ok()) status = disk_.List(member.Join(kPacksDirectory)).status();
    if (absl::IsUnavailable(status)) return status;
    any_manifests = any_manifests || (status.ok() && roster_.members(index).manifests());
    if (!status.ok()) failing[index] = status;
  }
  for (const auto& [index, why] : failing) {
    if (!any_manifests) return why;
    Release(index, why);
  }

  Roster next = roster_;
  bool behind = false;
  for (int index = 0; index < roster_.members_size(); ++index) {
    Candidate& member = members_[index];
    const bool has_manifests = roster_.members(index).manifests();
    if (!member.roster.ok()) {
      if (has_manifests) DropManifestsFrom(next, index);
      continue;
    }
    stamped_ = stamped_ || (has_manifests && member.Has(kStampFile));
    behind = behind || (has_manifests && IsNewer(roster_, *member.roster));
    if (member.roster->clustered()) next.set_clustered(true);
  }
  if (next.clustered() && !stamped_) {
    const auto there = std::ranges::find_if(members_, [&](const Candidate& one) {
      return one.roster.ok() && next.members(static_cast<int>(one.roster->index())).manifests();
    });
    return Error(Code::kInvalidArgument, there->path, " is a node of a cluster, and its ",
                 kStampFile, " is missing; copy another node's, or empty the directories");
  }
  roster_.set_clustered(next.clustered());
  // A change that was cut short is finished before anything is built on it.
  if (behind || next.drops() != roster_.drops()) RETURN_IF_ERROR(Commit(next));
  return Remember();
}

absl::Status Directories::CheckCouldBeMade(Disk& disk, const std::string& path) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, disk.List(path));
  return Candidate{.path = path, .names = std::move(names)}.CheckEmpty(disk, OtherFiles::kAllowed);
}

Directory Directories::Describe(int index) const {
  const Roster::Member& member = roster_.members(index);
  return {index, members_[index].path, member.state() == Roster::RETIRING, member.manifests(),
          members_[index].roster.status()};
}

std::vector<Directory> Directories::list() const {
  std::vector<Directory> directories;
  const absl::MutexLock lock(&mutex_);
  for (int index = 0; index < roster_.members_size(); ++index) {
    if (roster_.members(index).state() != Roster::LEFT) directories.push_back(Describe(index));
  }
  return directories;
}

std::vector<std::string> Directories::ListCopies() const {
  std::vector<std::string> copies;
  for (const Directory& one : list()) {
    if (one.has_manifests) copies.push_back(one.path + "/" + kManifestsDirectory);
  }
  return copies;
}

std::vector<std::string> Directories::StampPaths() const {
  std::vector<std::string> paths;
  for (const Directory& one : list()) {
    if (one.has_manifests) paths.push_back(one.path + "/" + kStampFile);
  }
  return paths;
}

absl::Status Directories::Write(Roster roster, int index, Candidate& member) {
  roster.set_index(index);
  RETURN_IF_ERROR(ReplaceJson(disk_, member.Join(kIdentityFile), roster));
  member.identity_lock = disk_.LockFile(member.Join(kIdentityFile)).value_or(nullptr);
  member.roster = std::move(roster);
  return absl::OkStatus();
}

absl::Status Directories::Commit(Roster next) {
  roster_.set_generation(roster_.generation() + 1);
  next.set_generation(roster_.generation());
  next.set_format_version(kFormatVersion);
  for (int index = 0; index < next.members_size(); ++index) {
    if (!next.members(index).manifests()) continue;
    RETURN_IF_ERROR(CheckStillThere(disk_, members_[index]));
    RETURN_IF_ERROR(Write(next, index, members_[index]));
  }
  roster_ = std::move(next);
  for (int index = 0; index < roster_.members_size(); ++index) {
    Candidate& member = members_[index];
    if (!roster_.members(index).manifests() && member.roster.ok() &&
        CheckStillThere(disk_, member).ok()) {
      Write(roster_, index, member).IgnoreError();
    }
  }
  if (const absl::Status noted = Remember(); !noted.ok()) Log(Level::kWarning, noted.message());
  return absl::OkStatus();
}

absl::Status Directories::Remember() const {
  if (!known_) return absl::OkStatus();
  std::vector<std::string> present;
  std::vector<std::string> away;
  for (int index = 0; index < roster_.members_size(); ++index) {
    const Candidate& member = members_[index];
    if (member.path.empty()) continue;
    const bool there = member.roster.ok() && roster_.members(index).state() != Roster::LEFT &&
                       CheckStillThere(disk_, member).ok();
    (there ? present : away).push_back(member.path);
  }
  known_->Update(away, roster_);
  return known_->Remember(present, roster_);
}

absl::Status Directories::MarkClustered() {
  const absl::MutexLock lock(&mutex_);
  if (roster_.clustered()) return absl::OkStatus();
  Roster next = roster_;
  next.set_clustered(true);
  return Commit(std::move(next));
}

absl::Status Directories::RecordPaths() {
  const absl::MutexLock lock(&mutex_);
  Roster next = roster_;
  for (int index = 0; index < next.members_size(); ++index) {
    if (members_[index].roster.ok())
      next.mutable_members(index)->set_path(RosterPath(members_[index].path));
  }
  // A lone directory needs no path to be found, and may be read-only.
  if (next.members_size() == 1) roster_ = next;
  if (next.SerializeAsString() == roster_.SerializeAsString()) return absl::OkStatus();
  return Commit(std::move(next));
}

absl::Status Directories::Examine(const Directory& directory) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(directory.path));
  if (std::ranges::count(names, kIdentityFile) == 0)
    return Error(Code::kNotFound, directory.path, " has no ", kIdentityFile,
                 "; is its disk mounted?");
  ASSIGN_OR_RETURN(const Roster there, ReadRoster(disk_, directory.path + "/" + kIdentityFile));
  if (there.store() == id_ && std::cmp_equal(there.index(), directory.index))
    return absl::OkStatus();
  return Error(Code::kNotFound, directory.path, " holds another directory now");
}

absl::Status Directories::Drop(int index) {
  if (!roster_.members(index).manifests()) return absl::OkStatus();
  if (std::ranges::count_if(roster_.members(), &Roster::Member::manifests) == 1)
    return Error(Code::kUnavailable, members_[index].path, " has the only copy of the manifests");
  Roster next = roster_;
  DropManifestsFrom(next, index);
  return Commit(std::move(next));
}

absl::Status Directories::DropManifests(int index) {
  const absl::MutexLock lock(&mutex_);
  return Drop(index);
}

absl::Status Directories::DropCopy(const std::string& copy, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  for (int index = 0; index < roster_.members_size(); ++index) {
    if (!roster_.members(index).manifests() || members_[index].Join(kManifestsDirectory) != copy)
      continue;
    RETURN_IF_ERROR(Drop(index));
    Log(Level::kError, "going on without the copy of the manifests in ", copy, ": ", why.message());
  }
  return absl::OkStatus();
}

void Directories::Release(int index, const absl::Status& why) {
  Candidate& member = members_[index];
  for (const std::string& path :
       {member.path, member.Join(kPacksDirectory), member.Join(kManifestsDirectory)}) {
    disk_.CloseDirectory(path);
  }
  member = {.path = member.path, .roster = why};
}

absl::Status Directories::SetAway(int index, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(Drop(index));
  Release(index, why);
  return absl::OkStatus();
}

absl::Status Directories::TakeBack(int index) {
  absl::ReleasableMutexLock finding(&mutex_);
  const std::string path = members_[index].path;
  finding.Release();
  absl::StatusOr<Candidate> back = Candidate::At(disk_, path);
  const absl::MutexLock lock(&mutex_);
  absl::Status status = back.ok() ? back->CheckIs(roster_, index) : back.status();
  if (status.ok() && back->roster->drops() > roster_.drops()) status = Diverged(path, "the others");
  if (status.ok()) status = back->Settle(disk_);
  if (!status.ok()) {
    Release(index, status);
    return status;
  }
  members_[index] = *std::move(back);
  Write(roster_, index, members_[index]).IgnoreError();
  return absl::OkStatus();
}

// It is listed as one that has left until it has its identity. So no crash leaves a member that
// seems to be away, or an identity whose index another directory gets.
absl::StatusOr<int> Directories::Enrol(Candidate& joining) {
  if (joining.Has(kIdentityFile)) {
    RETURN_IF_ERROR(joining.roster.status());
    const auto index = static_cast<int>(joining.roster->index());
    RETURN_IF_ERROR(joining.CheckIs(roster_, index));
    if (index >= roster_.members_size() || joining.roster->drops() > roster_.drops())
      return Diverged(joining.path, "the others");
    if (roster_.members(index).state() == Roster::LEFT) return index;
    return Error(Code::kAlreadyExists, joining.path, " is the store's directory ",
                 members_[index].path, ", or a copy of it; to move that, restart ckptd");
  }
  RETURN_IF_ERROR(joining.CheckEmpty(disk_, OtherFiles::kRefused));
  RETURN_IF_ERROR(disk_.MakeDirectory(joining.Join(kPacksDirectory)));
  RETURN_IF_ERROR(disk_.SyncDirectory(joining.path));
  Roster::Member& member = *roster_.add_members();
  member.set_path(RosterPath(joining.path));
  member.set_state(Roster::LEFT);
  members_.emplace_back();
  RETURN_IF_ERROR(Commit(roster_));
  RETURN_IF_ERROR(Write(roster_, roster_.members_size() - 1, joining));
  return roster_.members_size() - 1;
}

absl::StatusOr<Directory> Directories::Add(const std::string& path) {
  ASSIGN_OR_RETURN(Candidate joining, Candidate::At(disk_, path));
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const int index, Enrol(joining));
  Roster next = roster_;
  next.mutable_members(index)->set_path(RosterPath(path));
  next.mutable_members(index)->set_state(Roster::IN_USE);
  members_[index] = std::move(joining);
  const absl::Status added = Commit(std::move(next));
  if (!added.ok()) Release(index, added);
  RETURN_IF_ERROR(added);
  return Describe(index);
}

absl::Status Directories::SetRetiring(int index, bool retiring) {
  const absl::MutexLock lock(&mutex_);
  Roster next = roster_;
  next.mutable_members(index)->set_state(retiring ? Roster::RETIRING : Roster::IN_USE);
  return Commit(std::move(next));
}

// It keeps its identity, so that a start with only its path finds the others.
absl::Status Directories::Leave(int index) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(Drop(index));
  Roster next = roster_;
  next.mutable_members(index)->set_state(Roster::LEFT);
  RETURN_IF_ERROR(Commit(std::move(next)));
  Release(index, absl::UnavailableError("it is leaving"));
  members_[index] = {};
  return absl::OkStatus();
}

absl::Status Directories::ClearManifests(const Directory& directory) {
  ASSIGN_OR_RETURN(const std::vector<std::string> inside, disk_.List(directory.path));
  if (std::ranges::count(inside, kStampFile) > 0)
    RETURN_IF_ERROR(disk_.Remove(directory.path + "/" + kStampFile));
  if (std::ranges::count(inside, kManifestsDirectory) == 0) return absl::OkStatus();
  return manifests_.Clear(directory.path + "/" + kManifestsDirectory);
}

absl::Status Directories::AddManifests(int index) {
  absl::ReleasableMutexLock finding(&mutex_);
  const Directory directory = Describe(index);
  const bool clustered = stamped_ || roster_.clustered();
  finding.Release();
  const std::string copy = directory.path + "/" + kManifestsDirectory;
  RETURN_IF_ERROR(disk_.MakeDirectory(copy));
  RETURN_IF_ERROR(disk_.SyncDirectory(directory.path));
  if (clustered)
    RETURN_IF_ERROR(CopyStamp(disk_, StampPaths()[0], directory.path + "/" + kStampFile));
  return manifests_.AddCopy(copy, [&] {
    const absl::MutexLock lock(&mutex_);
    // Even if the commit fails, since a restart may then count on this copy.
    roster_.mutable_members(index)->set_manifests(true);
    return Commit(roster_);
  });
}

}  // namespace ckptd::server
