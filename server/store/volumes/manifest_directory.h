// A store's manifests, pins and marks: one directory to its users, and a copy on each of two disks.
//
// A change is made in every copy. If it fails in some and works in another, those are dropped,
// durably, and the change counts as done. So each copy is by itself a state that a crash could have
// left, and what is synced is in all of them. After a crash, a name that any copy has is kept.
#ifndef CKPTD_SERVER_STORE_VOLUMES_MANIFEST_DIRECTORY_H_
#define CKPTD_SERVER_STORE_VOLUMES_MANIFEST_DIRECTORY_H_

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// The one file there that is replaced in place.
inline constexpr char kArchiveStateFile[] = "archive.json";

// Of a path that it is given, only the last part counts. It must outlive its files. Thread-safe.
class ManifestDirectory final : public Files {
 public:
  // Who knows, durably, which directories are its copies.
  class Copies {
   public:
    virtual ~Copies() = default;
    // Never empty.
    virtual std::vector<std::string> ListCopies() const = 0;
    // Fails for the last.
    virtual absl::Status DropCopy(const std::string& copy, const absl::Status& why) = 0;
  };

  ManifestDirectory(Disk& disk, Copies& copies) : disk_(disk), copies_(copies) {}

  // Of the first copy.
  std::string path() const { return copies_.ListCopies().front(); }
  std::string PathOf(const std::string& name) const { return path() + "/" + name; }

  // For start-up.
  absl::Status Reconcile();
  // Makes `copy` equal to the others, and calls `record` while nothing changes. What it has from an
  // earlier time as a copy stays if it is still wanted, since it may be the only right one.
  absl::Status AddCopy(const std::string& copy, const std::function<absl::Status()>& record);

  // For a directory that is no copy any more.
  absl::Status Clear(const std::string& former_copy);

  // Those that can be opened.
  std::vector<std::shared_ptr<File>> OpenAll(const std::string& name);
  // Replaces the copies of a file that fail `check` with one that passes, if any does.
  absl::Status Mend(const std::string& name,
                    const std::function<absl::Status(std::shared_ptr<File>)>& check);

  absl::StatusOr<std::shared_ptr<File>> Create(const std::string& path, Mode mode) override;
  absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path, Mode mode) override;
  absl::Status Rename(const std::string& from, const std::string& to) override;
  absl::Status Remove(const std::string& path) override;
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override;
  absl::Status SyncDirectory(const std::string& directory) override;

 private:
  class NewFile;
  using Change = std::function<absl::Status(const std::string& copy)>;
  // No restart would see a change that is private. So if a shortage stops it, it merely fails.
  enum class Kind { kPrivate, kVisible };

  absl::Status InEveryCopy(Kind kind, const Change& change) ABSL_SHARED_LOCKS_REQUIRED(changing_);
  absl::StatusOr<std::set<std::string>> NamesInAny();
  // Whole or not at all. The name is not synced.
  absl::Status PutInto(const std::string& copy, const std::string& name, File& from);
  absl::Status CopyMissingInto(const std::string& copy, const std::set<std::string>& names);
  std::map<std::string, std::shared_ptr<NewFile>> BeingWritten();

  Disk& disk_;
  Copies& copies_;
  absl::Mutex changing_;  // Changes share it.
  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<NewFile>> being_written_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_MANIFEST_DIRECTORY_H_
