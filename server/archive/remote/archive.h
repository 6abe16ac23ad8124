// An archive's files, and moving manifests and packs to and from it. Every byte is checked on the
// way.
#ifndef CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVE_H_
#define CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVE_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "ckptd/archive.pb.h"
#include "server/archive/remote/rclone.h"
#include "server/catalog/archive_records.h"
#include "server/catalog/pack_contents.h"

namespace ckptd::server {

inline constexpr char kArchivedManifests[] = "manifests/";
std::string ArchivedManifestPath(const v1::Summary& summary);
std::string ArchivedPackPath(absl::string_view id);

// How many packs a server sends at once, and how many it fetches for each checkpoint.
inline constexpr size_t kArchiveTransfers = 4;
// How many packs' lists of blocks are in memory at once.
inline constexpr size_t kPacksInABatch = 64;

// Thread-safe.
class Archive {
 public:
  explicit Archive(std::unique_ptr<Rclone> rclone) : rclone_(std::move(rclone)) {}

  Rclone& rclone() { return *rclone_; }
  const std::string& name() const { return rclone_->name(); }

  // Nothing if there is no such file. One that cannot be parsed has no fields.
  absl::StatusOr<std::optional<v1::ArchiveOwner>> ReadOwner();
  // For a path with no owner.json. FailedPrecondition if there are signs that the user has meant an
  // archive that exists.
  absl::Status CheckNoneWasMeant();
  // Writes a small file, reads it and deletes it.
  absl::Status Try();
  // A file counts as lost only if the archive has this id.
  void Expect(const std::string& id);

  absl::Status SendManifest(const Manifest& manifest, const CancelCheck& cancel_check);
  // From this server's disks, where the caller must hold them. Each goes whole, with what other
  // checkpoints have in it.
  absl::Status SendPacks(const Manifest& manifest, const PacksToSend& which, PackStore& packs,
                         const PackSent& sent, const CancelCheck& cancel_check);

  absl::StatusOr<Manifest> FetchManifest(const v1::Summary& summary, std::shared_ptr<File> file,
                                         const CancelCheck& cancel_check);
  // Puts it in the place of any that the disks have.
  absl::StatusOr<PackHold> FetchPack(const PackContents& pack, PackStore& packs,
                                     const Fetched& fetched);

 private:
  absl::Status SendPack(const PackContents& pack, PackStore& packs,
                        const CancelCheck& cancel_check);
  absl::Status ReadPack(const PackContents& pack, const PackStep& take,
                        const CancelCheck& cancel_check);
  // For a file that was read too short.
  absl::Status WhyShort(const std::string& path, uint64_t length);

  const std::unique_ptr<Rclone> rclone_;
  absl::Mutex mutex_;
  std::string expected_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_REMOTE_ARCHIVE_H_
