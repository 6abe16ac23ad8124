// A checkpoint's manifest file. docs/format.md describes the layout.
#ifndef CKPTD_SERVER_CATALOG_MANIFEST_H_
#define CKPTD_SERVER_CATALOG_MANIFEST_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/manifest.pb.h"
#include "common/digest.h"
#include "common/status.h"
#include "server/store/disk/disk.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

struct ManifestContent {
  v1::Root root;  // With the summary, the generation, the retention and the packs.
  size_t shards = 0;
  // Fills in a clear shard. They are ordered by name, rank and offset. Thread-safe.
  std::function<void(size_t number, v1::Shard& shard)> describe{};
  std::vector<Digest> digests;
};

Ranges UnusedOf(const v1::PackRef& ref);
// Covers what the manifest uses of the pack.
PackHold HoldFor(const v1::PackRef& ref, PackStore& packs);

// Does not sync the file.
absl::Status WriteManifest(File& file, ManifestContent content);
// An archive's entry, which reads as a manifest that has this root and no shards.
std::string EncodeEntry(v1::Root root);

// Keeps only the root in memory. Thread-safe.
class Manifest {
 public:
  // Where else the same file is.
  struct Copies {
    std::function<std::vector<std::shared_ptr<File>>()> list;
    std::function<void(const File& copy)> mark_suspect;  // It was wrong where another was right.
  };

  // DataLoss if the file is damaged; Unimplemented if it needs a newer ckptd.
  static absl::StatusOr<Manifest> Open(std::shared_ptr<File> file, Copies copies = {});

  const v1::Root& root() const { return root_; }
  uint64_t file_bytes() const { return file_bytes_; }
  absl::StatusOr<std::string> ReadPartBytes(int index) const;
  absl::StatusOr<std::shared_ptr<const v1::Part>> ReadPart(int index) const;
  // These have no checksum of their own: a damaged one matches no block.
  absl::StatusOr<std::vector<Digest>> ReadDigests(uint64_t first, uint64_t count) const;

  // These do check them, against the shard's digest or against those of bytes that were read.
  absl::StatusOr<std::vector<Digest>> ReadShardDigests(uint64_t first, uint64_t bytes,
                                                       const std::string& digest) const;
  absl::Status CheckDigests(uint64_t first, std::span<const Digest> found) const;

  // Reads and checks all of it.
  absl::Status Check() const;
  // Gives `write` the bytes of a copy that is all right, in order.
  absl::Status CopyTo(
      const std::function<absl::Status(uint64_t offset, std::span<const std::byte>)>& write) const;

 private:
  struct Source {
    Copies copies;
    absl::Mutex mutex;
    std::shared_ptr<File> file ABSL_GUARDED_BY(mutex);  // The last that gave a right answer.
  };

  absl::Status ReadRoot(File& file);
  absl::Status ReadDigests(File& file, uint64_t first, std::span<Digest> digests) const;
  absl::Status FromAny(const std::function<absl::Status(File& file)>& read) const;

  std::shared_ptr<Source> source_ = std::make_shared<Source>();
  uint64_t file_bytes_ = 0;
  v1::Root root_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_MANIFEST_H_
