// A store is made in three rounds, so that a crash in between can be told from a missing disk:
//
//  1. Every directory gets ckptd.json.new.
//  2. The first directory gets manifests/, and every directory packs/. All still count as empty.
//  3. Each ckptd.json.new is renamed to ckptd.json. Once one is, start-up finishes the others.
#include "server/store/volumes/directories.h"

#include <algorithm>

#include "ckptd/manifest.pb.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/text.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {
namespace {

constexpr char kNewIdentity[] = "ckptd.json.new";
constexpr char kStamp[] = "cluster.json";
constexpr char kManifests[] = "manifests";
constexpr char kPacks[] = "packs";

struct Directory {
  std::string path;
  std::vector<std::string> names;

  bool Has(const char* name) const { return std::ranges::count(names, name) > 0; }
  bool Identified() const { return Has(kIdentityFile) || Has(kNewIdentity); }
  std::string Join(const std::string& name) const { return absl::StrCat(path, "/", name); }
};

absl::Status CheckEmpty(Disk& disk, const Directory& directory, Directories::OtherFiles others) {
  for (const std::string& name : directory.names) {
    if (name == "lost+found" || name == kNewIdentity) continue;
    if (name == kManifests || name == kPacks) {
      ASSIGN_OR_RETURN(const std::vector<std::string> inside, disk.List(directory.Join(name)));
      if (inside.empty()) continue;
    } else if (others == Directories::OtherFiles::kAllowed) {
      continue;
    }
    return Error(Code::kInvalidArgument, directory.path,
                 " is neither empty nor part of a store: it holds ", Quote(name), " and no ",
                 kIdentityFile);
  }
  return absl::OkStatus();
}

// Rounds 1 and 2.
absl::Status Initialise(Disk& disk, std::vector<Directory>& directories,
                        Directories::OtherFiles others) {
  v1::DirectoryIdentity identity;
  identity.set_format_version(kFormatVersion);
  identity.set_store(Id::Random().Hex());
  for (const Directory& directory : directories) {
    RETURN_IF_ERROR(CheckEmpty(disk, directory, others));
    identity.add_siblings(Printable(directory.path));
  }
  for (Directory& directory : directories) {
    RETURN_IF_ERROR(WriteJson(disk, directory.Join(kNewIdentity), identity));
    directory.names = {kNewIdentity};
    identity.set_index(identity.index() + 1);
  }
  RETURN_IF_ERROR(disk.MakeDirectory(directories[0].Join(kManifests)));
  for (const Directory& directory : directories) {
    RETURN_IF_ERROR(disk.MakeDirectory(directory.Join(kPacks)));
    RETURN_IF_ERROR(disk.SyncDirectory(directory.path));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::DirectoryIdentity> ReadIdentity(Disk& disk, const Directory& directory) {
  const std::string path =
      directory.Join(directory.Has(kIdentityFile) ? kIdentityFile : kNewIdentity);
  v1::DirectoryIdentity identity;
  ASSIGN_OR_RETURN(const bool parsed, ReadJson(disk, path, identity));
  if (parsed && identity.format_version() > kFormatVersion) {
    return Error(Code::kUnimplemented, directory.path, " has format version ",
                 identity.format_version(), " and this ckptd reads up to ", kFormatVersion,
                 "; use a newer ckptd");
  }
  if (!parsed || identity.format_version() == 0 ||
      std::cmp_greater_equal(identity.index(), identity.siblings_size())) {
    return Error(Code::kDataLoss, path, " is damaged");
  }
  return identity;
}

// Returns them by their index in the store.
absl::StatusOr<std::vector<Directory>> Arrange(Disk& disk, const std::vector<Directory>& given) {
  const Directory& known = *std::ranges::find_if(given, &Directory::Identified);
  ASSIGN_OR_RETURN(const v1::DirectoryIdentity first, ReadIdentity(disk, known));
  std::vector<Directory> arranged(first.siblings_size());
  for (const Directory& directory : given) {
    if (!directory.Identified() && given.size() > arranged.size()) {
      return Error(Code::kInvalidArgument, directory.path, " is not part of the store in ",
                   known.path, ", and directories cannot be added to a store");
    }
    if (!directory.Identified()) {
      return Error(Code::kUnavailable, directory.path, " has no ", kIdentityFile,
                   " while other data directories have; is its disk mounted?");
    }
    ASSIGN_OR_RETURN(const v1::DirectoryIdentity identity, ReadIdentity(disk, directory));
    if (identity.store() != first.store() || identity.siblings_size() != first.siblings_size()) {
      return Error(Code::kInvalidArgument, directory.path, " and ", known.path,
                   " belong to different stores");
    }
    Directory& place = arranged[identity.index()];
    if (!place.path.empty()) {
      return Error(Code::kInvalidArgument, directory.path, " is a copy of ", place.path);
    }
    place = directory;
  }
  for (int index = 0; index < first.siblings_size(); ++index) {
    if (arranged[index].path.empty()) {
      return Error(Code::kInvalidArgument, "the store has ", first.siblings_size(),
                   " data directories, and the one made as ", first.siblings(index),
                   " is not among those given");
    }
  }
  return arranged;
}

}  // namespace

absl::StatusOr<Directories> Directories::Open(Disk& disk, const std::vector<std::string>& paths,
                                              const std::function<absl::Status()>& may_create,
                                              OtherFiles others) {
  if (paths.empty()) return absl::InvalidArgumentError("no data directory was given");
  Directories opened;
  std::vector<Directory> given;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(opened.locks_.emplace_back(), disk.LockDirectory(path));
    ASSIGN_OR_RETURN(std::vector<std::string> names, disk.List(path));
    given.push_back({path, std::move(names)});
  }
  if (std::ranges::none_of(given, [](const Directory& one) { return one.Has(kIdentityFile); })) {
    if (may_create) RETURN_IF_ERROR(may_create());
    RETURN_IF_ERROR(Initialise(disk, given, others));
  }
  ASSIGN_OR_RETURN(const std::vector<Directory> arranged, Arrange(disk, given));
  for (const Directory& directory : arranged) {
    if (!directory.Has(kIdentityFile)) {
      RETURN_IF_ERROR(disk.Rename(directory.Join(kNewIdentity), directory.Join(kIdentityFile)));
    }
    ASSIGN_OR_RETURN(opened.locks_.emplace_back(), disk.LockFile(directory.Join(kIdentityFile)));
    RETURN_IF_ERROR(disk.SyncDirectory(directory.path));
    opened.paths_.push_back(directory.path);
    opened.packs_.push_back(directory.Join(kPacks));
  }
  ASSIGN_OR_RETURN(const v1::DirectoryIdentity identity,
                   ReadIdentity(disk, {arranged[0].path, {kIdentityFile}}));
  if (identity.clustered() && !arranged[0].Has(kStamp)) {
    return Error(Code::kInvalidArgument, arranged[0].path, " is a node of a cluster, and its ",
                 kStamp, " is missing; copy another node's, or empty the directories");
  }
  opened.id_ = identity.store();

  opened.stamp_path_ = arranged[0].Join(kStamp);
  opened.stamped_ = arranged[0].Has(kStamp);
  opened.manifests_ = arranged[0].Join(kManifests);
  return opened;
}

absl::Status Directories::CheckCouldBeMade(Disk& disk, const std::string& path) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, disk.List(path));
  return CheckEmpty(disk, {path, std::move(names)}, OtherFiles::kAllowed);
}

absl::Status Directories::MarkClustered(Disk& disk) const {
  const Directory first{paths_[0], {kIdentityFile}};
  ASSIGN_OR_RETURN(v1::DirectoryIdentity identity, ReadIdentity(disk, first));
  if (identity.clustered()) return absl::OkStatus();
  identity.set_clustered(true);
  return ReplaceJson(disk, first.Join(kIdentityFile), identity);
}

}  // namespace ckptd::server
