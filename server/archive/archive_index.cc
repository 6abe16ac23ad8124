#include "server/archive/archive_index.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "server/store/disk/posix_file.h"

namespace ckptd::server {
namespace {

constexpr char kPendingSuffix[] = ".pending";

// In the order of the paths. One that is damaged is DataLoss.
absl::StatusOr<std::vector<absl::StatusOr<v1::Root>>> ReadRoots(
    Archive& archive, const std::vector<std::string>& paths) {
  std::vector<absl::StatusOr<v1::Root>> roots;
  if (paths.empty()) return roots;
  std::error_code ignored;
  std::string directory = std::filesystem::temp_directory_path(ignored) / "ckptd-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr)
    return ErrnoError(errno, "cannot make a temporary directory for the archive's list");
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(directory, ignored); };
  RETURN_IF_ERROR(archive.rclone().CopyTo(directory, paths));
  for (const std::string& path : paths) {
    Fd fd(open(absl::StrCat(directory, "/", path).c_str(), O_RDONLY | O_CLOEXEC));
    if (!fd.valid())
      return Error(Code::kUnavailable, "the archive ", archive.name(), " did not send ", path);
    const absl::StatusOr<Manifest> read =
        Manifest::Open(std::make_shared<PosixFile>(std::move(fd), path));
    if (!read.ok() && !absl::IsDataLoss(read.status()))
      return Annotate(read.status(), absl::StrCat(path, " in the archive ", archive.name()));
    roots.push_back(read.ok() ? absl::StatusOr<v1::Root>(read->root()) : read.status());
  }
  return roots;
}

}  // namespace

std::string ArchivedEntryPath(const v1::Summary& summary) {
  return kArchivedManifests + EntryName(summary);
}

std::string PendingEntryPath(const v1::Summary& summary) {
  return absl::StrCat(kArchivedManifests, NameStem(summary), kPendingSuffix);
}

std::string ArchivedPinPath(const v1::Summary& summary) {
  return kArchivedManifests + PinName(summary);
}

absl::Status ArchiveIndex::Read(Archive& archive) {
  ASSIGN_OR_RETURN(files, archive.rclone().ListAll());
  if (!files.contains(kOwnerFile))
    return Error(Code::kUnavailable, "the archive ", archive.name(), " lists no ", kOwnerFile);
  unreadable.clear();
  torn.clear();
  std::set<std::string> known;
  const auto keep_listed = [&](Entries& some, const auto& path_of) {
    std::erase_if(some, [&](const auto& at) {
      return !files.contains(*known.insert(path_of(at.second.summary())).first);
    });
  };
  keep_listed(entries, ArchivedEntryPath);
  keep_listed(pending, PendingEntryPath);

  std::vector<std::string> paths;
  for (const auto& [path, size] : files) {
    if (path.starts_with(kArchivedManifests) && !known.contains(path) &&
        (path.ends_with(kEntrySuffix) || path.ends_with(kPendingSuffix))) {
      paths.push_back(path);
    }
  }
  ASSIGN_OR_RETURN(auto roots, ReadRoots(archive, paths));
  for (size_t at = 0; at < paths.size(); ++at) {
    const std::string& path = paths[at];
    absl::StatusOr<v1::Root>& root = roots[at];
    const bool is_pending = path.ends_with(kPendingSuffix);
    const std::string manifest =
        absl::StrCat(absl::StripSuffix(path, kEntrySuffix), kManifestSuffix);
    if (!root.ok() && !is_pending && files.contains(manifest)) {
      ASSIGN_OR_RETURN(auto whole, ReadRoots(archive, {manifest}));
      root = std::move(whole[0]);
      if (root.ok()) root->clear_parts();
    }
    if (root.ok() && (is_pending ? PendingEntryPath : ArchivedEntryPath)(root->summary()) == path) {
      const std::string id = root->summary().id();
      (is_pending ? pending : entries)[id] = *std::move(root);
    } else if (ClassifyName(absl::StrCat(path.substr(0, path.rfind('.')), kEntrySuffix)).second) {
      (is_pending ? torn : unreadable).insert(path);
    }
  }
  incomplete.clear();
  for (const auto& [id, entry] : entries) {
    if (!IsWhole(entry)) incomplete.insert(id);
  }
  return absl::OkStatus();
}

bool ArchiveIndex::Has(const v1::PackRef& pack) const {
  const auto file = files.find(ArchivedPackPath(pack.id()));
  return file != files.end() && file->second == pack.length();
}

bool ArchiveIndex::IsWhole(const v1::Root& entry) const {
  return files.contains(ArchivedManifestPath(entry.summary())) &&
         std::ranges::all_of(entry.packs(), [&](const v1::PackRef& pack) { return Has(pack); });
}

}  // namespace ckptd::server
