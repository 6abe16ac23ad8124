// What the archive holds, as its owner knows it from one listing and from its own changes since.
#ifndef CKPTD_SERVER_ARCHIVE_ARCHIVE_INDEX_H_
#define CKPTD_SERVER_ARCHIVE_ARCHIVE_INDEX_H_

#include <map>
#include <set>
#include <string>

#include "server/archive/remote/archive.h"

namespace ckptd::server {

std::string ArchivedEntryPath(const v1::Summary& summary);
// An entry under another name. It is there while the checkpoint's files come or go, and proves that
// they are garbage if that was cut short.
std::string PendingEntryPath(const v1::Summary& summary);
std::string ArchivedPinPath(const v1::Summary& summary);

struct ArchiveIndex {
  using Entries = std::map<std::string, v1::Root>;  // By id.

  // Reads only the entries that it does not have yet.
  absl::Status Read(Archive& archive);
  // Whether its manifest and its packs are there.
  bool IsWhole(const v1::Root& entry) const;
  bool Has(const v1::PackRef& pack) const;

  Rclone::Sizes files;
  Entries entries;
  Entries pending;
  std::set<std::string> incomplete;  // The ids of the entries that were not whole in the listing.
  std::set<std::string> unreadable;  // The paths of entries whose manifests do not help either.
  std::set<std::string> torn;        // Those of pending entries, which nothing else has followed.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_ARCHIVE_INDEX_H_
