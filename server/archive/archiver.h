// Keeping the archive and the catalog in step.
//
// A checkpoint goes to the archive in this order: its pending entry, its packs, its manifest, its
// pin, and its entry, with which it is there. It leaves in the reverse order. The archive loses a
// checkpoint only if the catalog has a record of its removal, or if the archive has a newer one of
// the same step.
#ifndef CKPTD_SERVER_ARCHIVE_ARCHIVER_H_
#define CKPTD_SERVER_ARCHIVE_ARCHIVER_H_

#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/backoff.h"
#include "server/archive/archive_plan.h"
#include "server/archive/ownership.h"
#include "server/catalog/catalog.h"

namespace ckptd::server {

class Archiver {
 public:
  Archiver(Catalog& catalog, ArchiveRecords& records, Archive& archive, Ownership& ownership,
           absl::Duration poll)
      : catalog_(catalog),
        records_(records),
        archive_(archive),
        ownership_(ownership),
        poll_(poll) {}
  ~Archiver() { cancelled_ = true; }

  // For one thread to call often.
  void Work();
  // For any thread. Gives up on a checkpoint that retention waits to remove, if one is being sent.
  bool GiveUpExpired();

 private:
  // It holds the checkpoint until its entry is written.
  struct Sent {
    Catalog::Found found;
    absl::Status status;
  };
  struct Postponed {
    absl::Time until;
    std::string why;
    Backoff pauses;
  };

  absl::Status Pass();
  absl::Status UpdateCatalog(const ArchivePlan& plan);
  absl::Status UpdatePins(const ArchivePlan& plan);
  void WatchUpload(const Runs& runs);
  absl::Status StartUpload(const ArchivePlan& plan);
  Sent Send(Catalog::Found found, const PacksToSend& packs);
  absl::Status FinishUpload(const Runs& runs);
  void Postpone(const v1::Summary& which, const absl::Status& why);
  absl::Status Withdraw(const ArchivePlan& plan);
  absl::Status Clean(const ArchivePlan& plan);
  absl::Status Write(const std::string& path, const std::string& bytes);
  absl::Status Delete(const std::vector<std::string>& paths);
  absl::Status CheckHeld();
  void RecordStall(const absl::Status& outcome);

  Catalog& catalog_;
  ArchiveRecords& records_;
  Archive& archive_;
  Ownership& ownership_;
  const absl::Duration poll_;

  ArchiveIndex index_;
  uint64_t index_term_ = 0;
  absl::Time next_listing_ = absl::InfinitePast();
  uint64_t changes_seen_ = 0;
  absl::Time next_pass_ = absl::InfinitePast();  // If nothing changes.
  absl::Time paused_until_ = absl::InfinitePast();
  Backoff pauses_{{poll_ / 8, 12 * poll_}};
  std::vector<std::string> conflicts_;
  std::map<std::string, Postponed> postponed_;  // By id.
  bool kept_go_first_ = false;

  v1::Summary sending_;  // Or the last that was.
  absl::Mutex mutex_;
  std::set<uint32_t> packs_sent_ ABSL_GUARDED_BY(mutex_);  // Of that.
  std::atomic<bool> expired_ = false;
  std::atomic<bool> cancelled_ = false;
  std::future<Sent> upload_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_ARCHIVER_H_
