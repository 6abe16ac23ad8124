// Seeing that only one process changes an archive.
//
// The owner reads owner.json at every poll. Another process that wants the archive adds a claim to
// that file. A living owner removes the claim, and the other gives up. A claim that stays for
// longer than several polls wins. So after a read that found no new owner, none can come for a
// while.
#ifndef CKPTD_SERVER_ARCHIVE_OWNERSHIP_H_
#define CKPTD_SERVER_ARCHIVE_OWNERSHIP_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "server/archive/remote/archive.h"

namespace ckptd::server {

class Ownership {
 public:
  Ownership(Archive& archive, ArchiveRecords& records, std::string node, absl::Duration poll)
      : archive_(archive), records_(records), node_(std::move(node)), poll_(poll) {}

  // Records that the store has this archive now, if it had none or another, and that this server
  // works on it.
  absl::Status Bind();
  // For one thread to call often. It records the outcome in the archive's state.
  void Check();

  // The rest is thread-safe. Whether the archive may be changed now.
  bool IsHeld();
  // The last look failed, or found another owner.
  bool has_failed() const { return failed_; }
  // Rises each time that the archive is taken.
  uint64_t term() const { return term_; }

 private:
  // FailedPrecondition if it is not this store's.
  absl::Status Look();
  absl::Status CheckIdentity(const v1::ArchiveOwner& owner, const v1::ArchiveState& state);
  // OK once the claim has won.
  absl::Status Claim(v1::ArchiveOwner owner);
  absl::Status Take(v1::ArchiveOwner owner);
  void Record(const absl::Status& outcome);

  Archive& archive_;
  ArchiveRecords& records_;
  const std::string node_;
  const absl::Duration poll_;

  absl::Time next_look_ = absl::InfinitePast();
  absl::Time torn_since_ = absl::InfiniteFuture();
  absl::Time recorded_at_ = absl::InfinitePast();
  std::string token_;
  std::string claim_;
  absl::Time claimed_at_;
  bool has_lost_ = false;  // Only a restart claims it from another store again.

  std::atomic<bool> failed_ = false;
  std::atomic<uint64_t> term_ = 0;
  absl::Mutex mutex_;
  absl::Time held_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_OWNERSHIP_H_
