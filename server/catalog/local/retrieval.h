// Bringing a checkpoint's packs back from the archive to a single server, as its readers want them.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_RETRIEVAL_H_
#define CKPTD_SERVER_CATALOG_LOCAL_RETRIEVAL_H_

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/archive/remote/archive.h"

namespace ckptd::server {

// What it has brought back stays while it lives. Packs are given by their places in the manifest's
// root. Thread-safe.
class Retrieval {
 public:
  Retrieval(Manifest manifest, Archive& archive, PackStore& packs);
  ~Retrieval();

  const Manifest& manifest() const { return manifest_; }
  const PackHolds& holds() const { return holds_; }

  // Returns how many of their bytes are still to come. It must be repeated until none are.
  absl::StatusOr<uint64_t> Want(std::span<const uint32_t> packs);
  // The disks may have a pack only in part, for another checkpoint.
  bool IsReady(uint32_t pack);
  bool IsWhole();
  // Its thread may be making room then, so whoever makes room must not wait for it.
  bool IsWorking();
  // Whether it has brought nothing back, or has not been asked for an hour.
  bool IsSpare();

 private:
  enum class State { kAbsent, kWanted, kReady };

  bool HasPack(uint32_t pack) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work();
  absl::Status Bring(uint32_t index, const PackContents& pack);
  absl::Status NoteBytes(uint64_t bytes);

  const Manifest manifest_;
  Archive& archive_;
  PackStore& packs_;
  PackHolds holds_;
  absl::Mutex mutex_;
  std::vector<State> states_ ABSL_GUARDED_BY(mutex_);
  absl::Time wanted_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_try_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool working_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread worker_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_RETRIEVAL_H_
