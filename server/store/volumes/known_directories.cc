#include "server/store/volumes/known_directories.h"

#include <mntent.h>
#include <pwd.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>

#include "absl/strings/escaping.h"
#include "ckptd/manifest.pb.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/text.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {
namespace {

absl::StatusOr<v1::KnownDirectory> WhereIs(const std::string& path) {
  std::error_code error;
  const std::string real = std::filesystem::canonical(path, error);
  if (error) return ErrnoError(error.value(), "cannot resolve " + path);
  struct statvfs facts{};
  if (statvfs(real.c_str(), &facts) != 0) return ErrnoError(errno, "cannot measure " + path);
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(setmntent("/proc/self/mounts", "re"),
                                                     endmntent);
  if (mounts == nullptr) return ErrnoError(errno, "cannot read /proc/self/mounts");

  v1::KnownDirectory place;
  place.set_path(Printable(real));
  place.set_file_system_id(absl::StrCat(absl::Hex(facts.f_fsid)));
  std::array<char, 16 * kKiB> line{};
  size_t longest = 0;
  for (mntent mount{}; getmntent_r(mounts.get(), &mount, line.data(), line.size()) != nullptr;) {
    const std::string point = mount.mnt_dir;
    if (point.size() < longest || (point != "/" && !(real + "/").starts_with(point + "/")))
      continue;
    longest = point.size();
    place.set_mount_point(Printable(point));
    place.set_source(Printable(mount.mnt_fsname));
    place.set_file_system(Printable(mount.mnt_type));
  }
  if (place.file_system() == "tmpfs" || place.file_system() == "ramfs") {
    std::ifstream("/proc/sys/kernel/random/boot_id") >> *place.mutable_boot();
  }
  return place;
}

bool IsSameDisk(const v1::KnownDirectory& then, const v1::KnownDirectory& now) {
  return then.mount_point() == now.mount_point() && then.source() == now.source() &&
         then.file_system() == now.file_system() &&
         (then.file_system_id() == now.file_system_id() || then.boot() != now.boot());
}

std::string MountOf(const v1::KnownDirectory& place) {
  return absl::StrCat(place.source(), " at ", place.mount_point(), " (", place.file_system(), " ",
                      place.file_system_id(), ")");
}

void Note(const Roster& roster, v1::KnownDirectory& place) {
  place.set_store(roster.store());
  place.set_drops(roster.drops());
  place.clear_directories();
  for (const Roster::Member& member : roster.members()) {
    if (member.state() != Roster::LEFT && roster.members_size() > 1)
      place.add_directories(member.path());
  }
}

// A directory of that store which is still there, and is not among the paths. Or empty.
std::string RestOfStore(Disk& disk, const v1::KnownDirectory& then,
                        const std::vector<std::string>& paths) {
  for (const std::string& other : then.directories()) {
    const absl::StatusOr<Roster> roster = ReadRoster(disk, other + "/" + kIdentityFile);
    if (roster.ok() && roster->store() == then.store() &&
        std::ranges::count(paths, other, RosterPath) == 0)
      return other;
  }
  return "";
}

}  // namespace

std::string DefaultStateDirectory() {
  const auto path_in = [](const char* variable) {
    const std::string value(absl::NullSafeStringView(std::getenv(variable)));
    return value.starts_with('/') ? value : "";
  };
  if (const std::string all = path_in("STATE_DIRECTORY"); !all.empty()) {
    return all.substr(0, all.find(':'));
  }
  if (const std::string base = path_in("XDG_STATE_HOME"); !base.empty()) return base + "/ckptd";
  std::string home = path_in("HOME");
  if (const passwd* user = home.empty() ? getpwuid(geteuid()) : nullptr) home = user->pw_dir;
  return home + "/.local/state/ckptd";
}

// By the path as it is given, since a link may lead elsewhere while a disk is away.
std::string KnownDirectories::FileFor(const std::string& path) const {
  const std::string normal = (std::filesystem::absolute(path) / "").lexically_normal();
  return absl::StrCat(directory_, "/", absl::BytesToHexString(AsBytes(Hash(normal))), ".json");
}

absl::Status KnownDirectories::Check(const std::vector<std::string>& paths,
                                     const std::string& store) const {
  for (const std::string& path : paths) {
    const absl::StatusOr<v1::KnownDirectory> where = WhereIs(path);
    for (const std::string& file : {FileFor(path), FileFor(where.ok() ? where->path() : path)}) {
      if (std::error_code ignored; !std::filesystem::exists(file, ignored)) continue;
      v1::KnownDirectory then;
      ASSIGN_OR_RETURN(const bool parsed, ReadJson(disk_, file, then));
      if (const std::string rest = store.empty() ? RestOfStore(disk_, then, paths) : "";
          !rest.empty()) {
        return Error(Code::kInvalidArgument, path, " was part of a store that is still in ", rest,
                     "; add that to --data-dir, or start once with --new-store to make another");
      }
      RETURN_IF_ERROR(where.status());
      const v1::KnownDirectory& now = *where;
      if (parsed ? then.store() == store || IsSameDisk(then, now) : !store.empty()) continue;
      return Error(Code::kUnavailable, path, " held ", store.empty() ? "a" : "another", " store",
                   parsed ? " on " + MountOf(then) : "", ", says ", file, ". It is now on ",
                   MountOf(now), "; mount its disk, or start once with --new-store to ",
                   store.empty() ? "make a new store" : "serve the store that is there now");
    }
  }
  return absl::OkStatus();
}

absl::Status KnownDirectories::CheckNotBehind(const std::vector<std::string>& paths,
                                              const Roster& roster) const {
  for (const std::string& path : paths) {
    v1::KnownDirectory then;
    if (!ReadJson(disk_, FileFor(path), then).value_or(false) || then.store() != roster.store() ||
        then.drops() <= roster.drops()) {
      continue;
    }
    return Error(
        Code::kUnavailable, "the store has gone on without the disks that are there now, says ",
        FileFor(path),
        "; mount the others, or start once with --new-store to go back to what these have");
  }
  return absl::OkStatus();
}

absl::Status KnownDirectories::CheckStillMounted(const std::string& path) const {
  const std::string file = FileFor(path);
  v1::KnownDirectory then;
  if (!ReadJson(disk_, file, then).value_or(false)) return absl::OkStatus();
  std::filesystem::path there = path;
  for (std::error_code ignored;
       !std::filesystem::exists(there, ignored) && there.has_relative_path();)
    there = there.parent_path();
  ASSIGN_OR_RETURN(const v1::KnownDirectory now, WhereIs(there));
  const std::string above = now.mount_point() == "/" ? "/" : now.mount_point() + "/";
  if (then.mount_point() == now.mount_point() || !then.mount_point().starts_with(above))
    return absl::OkStatus();
  return Error(Code::kUnavailable, path, " held checkpoints on ", MountOf(then),
               ", which is not mounted there now; mount it, or to start anew, delete ", file);
}

absl::Status KnownDirectories::Write(const std::string& file,
                                     const v1::KnownDirectory& place) const {
  // So that a full or read-only state directory stops no later start.
  v1::KnownDirectory then;
  if (ReadJson(disk_, file, then).value_or(false) &&
      then.SerializeAsString() == place.SerializeAsString()) {
    return absl::OkStatus();
  }
  std::error_code error;
  std::filesystem::create_directories(directory_, error);
  if (error) return ErrnoError(error.value(), "cannot create " + directory_);
  return ReplaceJson(disk_, file, place);
}

absl::Status KnownDirectories::Remember(const std::vector<std::string>& paths,
                                        const Roster& roster) const {
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(v1::KnownDirectory place, WhereIs(path));
    Note(roster, place);
    for (const std::string& file : std::set{FileFor(path), FileFor(place.path())}) {
      const absl::Status written = Write(file, place);
      if (written.ok() || place.mount_point() == "/") continue;
      return Error(absl::IsUnavailable(written) ? Code::kUnavailable : Code::kInvalidArgument,
                   "cannot note which disk ", path,
                   " is on, so a later start could take its bare mount point for an empty disk: ",
                   written.message(), "; set XDG_STATE_HOME to a directory that ckptd can write");
    }
  }
  return absl::OkStatus();
}

void KnownDirectories::Update(const std::vector<std::string>& paths, const Roster& roster) const {
  for (const std::string& path : paths) {
    v1::KnownDirectory place;
    if (!ReadJson(disk_, FileFor(path), place).value_or(false) || place.store() != roster.store())
      continue;
    Note(roster, place);
    Write(FileFor(path), place).IgnoreError();
  }
}

}  // namespace ckptd::server
