// The manifests of checkpoints that only the archive has, fetched for their readers.
#ifndef CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVED_MANIFESTS_H_
#define CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVED_MANIFESTS_H_

#include <atomic>
#include <future>
#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "server/archive/remote/archive.h"
#include "server/store/volumes/manifest_directory.h"

namespace ckptd::server {

// Thread-safe.
class ArchivedManifests {
 public:
  // `archive` may be null.
  ArchivedManifests(Archive* archive, ManifestDirectory& directory)
      : archive_(archive), directory_(directory) {}
  ~ArchivedManifests() { closing_ = true; }

  // Unavailable while it is on its way, since a call that waited would keep a thread from saves.
  absl::StatusOr<Manifest> Open(const v1::Summary& summary);
  // Lets go of those that nobody has asked for lately.
  void Tidy();

 private:
  struct Fetch {
    std::shared_future<absl::StatusOr<Manifest>> outcome;
    absl::Status last_failure;
    absl::Time asked;
  };

  Archive* const archive_;
  ManifestDirectory& directory_;
  std::atomic<bool> closing_ = false;
  absl::Mutex mutex_;
  std::map<std::string, Fetch> fetches_ ABSL_GUARDED_BY(mutex_);  // By checkpoint.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVED_MANIFESTS_H_
