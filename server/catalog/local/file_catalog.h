// The catalog of a single server, which is its directory of manifests.
//
// A save, from its first byte to its commit:
//
//  1. Make the manifest's file under a temporary name, and sync that name. While it is there, the
//     save's packs are known to be unfinished.
//  2. Once the packs are durable, write and sync the manifest. A failure here leaves nothing.
//  3. Rename it, and sync the directory. It is now durable, and only now can be found.
//  4. Rename the manifests that it replaces or that retention drops to tombstones, and sync again.
//  5. Let go of their packs. No pack is deleted while a manifest that names it could come back.
//
// After a failed sync of the directory, nobody knows what a restart will find there. So the catalog
// then changes nothing, frees nothing, and gives no answer that a restart could contradict.
//
// A change holds its run's lock throughout, and `mutex_` only while it looks at memory. Look-ups
// take only `mutex_`, so none waits for a disk.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_FILE_CATALOG_H_
#define CKPTD_SERVER_CATALOG_LOCAL_FILE_CATALOG_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "server/archive/remote/archived_manifests.h"
#include "server/catalog/archive_records.h"
#include "server/catalog/catalog.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/local/retrieval.h"
#include "server/catalog/local/run_locks.h"
#include "server/catalog/local/tombstones.h"
#include "server/catalog/records.h"
#include "server/store/disk/atomic_file.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {

class FileCatalog final : public Catalog, public ArchiveRecords {
 public:
  struct Options {
    Clock clock;
    // Retention spares what it finds at start-up for this long, so that readers can come back.
    absl::Duration grace;
    absl::Duration reference_age;  // Of the oldest pack that a save may refer to.
    uint64_t cache_bytes;
    Archive* archive = nullptr;
  };
  // A save whose packs are durable.
  struct Finished {
    ManifestContent manifest;
    PackHolds packs;
    Charge space;
    std::string replaces;
    std::optional<v1::Parents> parents;
  };

  // Recovers the directory.
  static absl::StatusOr<std::unique_ptr<FileCatalog>> Open(Directories& directories,
                                                           PackStore& packs, Options options);

  absl::StatusOr<SaveTarget> Prepare(const v1::BeginSaveRequest& request) override;
  std::shared_ptr<SaveTransaction> Begin(const v1::BeginSaveRequest& request,
                                         const SaveTarget& target, const Id& id,
                                         Charge memory) override;
  absl::Status Recall(const std::string& run, const std::string& id) override;
  absl::StatusOr<Found> Find(const v1::FindRequest& request) override;
  absl::Status List(const v1::ListRequest& request, const Visible& visible,
                    v1::ListReply& reply) override;
  absl::Status WithSteps(const std::string& run,
                         const std::function<void(const Steps&)>& look) override;
  absl::StatusOr<uint64_t> Remove(const v1::RemoveRequest& request,
                                  const std::string& who) override;
  absl::Status Pin(const std::string& run, int64_t step, bool pinned) override;
  absl::StatusOr<std::shared_ptr<CheckpointReader>> Peek(const v1::Summary& which) override;
  bool Has(const v1::Summary& which) override;
  void NoteScrubbed(const v1::Summary& which, bool whole) override;
  void NoteDiskLost() override;
  void Tidy() override;
  absl::Status Survey(const Visible& visible, v1::SurveyReply& reply) override;
  absl::Status Overview(const Visible& visible, v1::OverviewReply& reply) override;

  std::string store_id() const override { return id_; }
  bool IsInChargeOfArchive() const override { return true; }
  v1::ArchiveState archive_state() override;
  absl::Status ChangeArchiveState(const std::function<void(v1::ArchiveState&)>& change) override;
  uint64_t changes() const override { return changes_; }
  absl::StatusOr<Snapshot> TakeSnapshot() override;
  absl::Status SendPacks(const CheckpointReader& reader, const PacksToSend& packs,
                         const PackSent& sent, const CancelCheck& cancel_check) override;
  absl::Status MarkArchived(const v1::Root& entry) override;
  absl::Status MarkNotArchived(const v1::Summary& which) override;
  absl::Status MarkIncomplete(const v1::Summary& which) override;
  absl::Status Adopt(const v1::Root& entry, bool pinned) override;
  absl::Status ForgetRemoved(const v1::Summary& which) override;
  bool Evict(std::span<const v1::Summary> which) override;

  // Whether every manifest can be read.
  bool IsSound();

  // The rest is for its transactions. The run's latest checkpoint, or null if that cannot be read.
  std::unique_ptr<PreviousCheckpoint> PreviousOf(const std::string& run);
  // Step 1. With `durably` false, for a save that has no packs of its own, nothing is synced.
  absl::StatusOr<std::shared_ptr<AtomicFile>> CreateManifest(const Id& save, bool durably);
  // Unknown if a restart may yet find it committed.
  absl::Status Commit(AtomicFile& file, Finished save);
  // For a save that will never commit, and has let go of its packs.
  void Discard(const Id& save) { tombstones_.Add(PathOf(save.Hex() + kTemporarySuffix)); }

 private:
  // A checkpoint that the archive may still have.
  struct Removed {
    v1::Summary summary;
    std::string entry;                       // The name of any that it has left.
    std::weak_ptr<const PackHolds> readers;  // That need the archive's copy.
    PackHold keeps_tombstone = std::make_shared<Pack>();
  };

  FileCatalog(Directories& directories, PackStore& packs, Options options)
      : directory_(directories.manifests()),
        id_(directories.id()),
        packs_(packs),
        options_(std::move(options)) {}

  std::string PathOf(const std::string& name) const { return directory_.PathOf(name); }
  absl::Status Load();
  absl::Status LoadArchiveState();
  // For a copy of a record, which holds its packs.
  absl::StatusOr<Manifest> OpenManifest(const Record& record, const std::string& run);
  // Returns which step to use instead.
  std::string SetDamaged(const v1::Summary& which, bool damaged);
  Found ForReader(const v1::Checkpoint& checkpoint, Manifest manifest,
                  std::shared_ptr<const PackHolds> holds,
                  std::shared_ptr<CheckpointReader::Parts> parts);
  absl::StatusOr<Found> FindInArchive(const v1::Summary& which);
  absl::Status FinishRetrieval(const Retrieval& retrieval);
  void TidyRetrievals();
  absl::Status EvictOne(const v1::Summary& which);

  const Steps& StepsOf(const std::string& key) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Record*> Lookup(const v1::FindRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Record*> Lookup(const v1::Summary& which) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These need the lock of the run with that key.
  absl::StatusOr<Record*> LookupToChange(const v1::Summary& which);
  absl::Status Publish(const std::string& key, AtomicFile& file, Record record,
                       const Finished& save);
  absl::Status Freeze(const std::string& key, const absl::Status& cause);
  absl::Status Sync(const std::string& key);
  // Whether the name is gone after a change that was to take it away.
  absl::Status CheckGone(const std::string& name, const absl::Status& changed);
  bool MayBeArchived(const Record& record) const;
  absl::Status MakeTombstone(const Record& record);
  // Once its tombstone is durable.
  void Release(const std::string& key, const Record& record);
  absl::Status PublishFile(const std::string& key, const std::string& name, absl::string_view text);
  absl::Status PublishFile(const std::string& key, const std::string& name,
                           const std::function<absl::Status(File& file)>& fill);
  absl::Status DropReplaced(const std::string& key, Record& record);
  // Once it has returned, a restart would remove them all. Returns the file's path.
  absl::StatusOr<std::string> AnnounceRemovals(const std::string& key, const Steps& steps,
                                               const std::vector<Removal>& removals);
  // Calls `choose` under `mutex_`, and removes what that returns. Returns how many.
  absl::StatusOr<uint64_t> Drop(
      const std::string& key,
      const std::function<absl::StatusOr<std::vector<Removal>>(const Steps& steps)>& choose,
      bool all_or_none = false);
  void Retain(const std::string& key);

  ManifestDirectory& directory_;
  const std::string id_;
  PackStore& packs_;
  const Options options_;
  ReadCache cache_{packs_, options_.cache_bytes};
  Tombstones tombstones_{directory_, packs_};
  RunLocks run_locks_;
  ArchivedManifests archived_manifests_{options_.archive, directory_};
  std::atomic<uint64_t> changes_ = 0;

  absl::Mutex unlisted_mutex_;
  PackHolds aside_packs_ ABSL_GUARDED_BY(unlisted_mutex_);  // Of manifests that are set aside.
  std::set<std::string> aside_ids_ ABSL_GUARDED_BY(unlisted_mutex_);
  std::map<std::string, Removed> removed_ ABSL_GUARDED_BY(unlisted_mutex_);  // By id.

  absl::Mutex mutex_;
  Runs runs_ ABSL_GUARDED_BY(mutex_);                        // None is empty.
  std::set<std::string> owed_ ABSL_GUARDED_BY(mutex_);       // Runs whose retention is unfinished.
  absl::Status frozen_ ABSL_GUARDED_BY(mutex_);              // Set by a failed sync or rename,
  std::set<std::string> uncertain_ ABSL_GUARDED_BY(mutex_);  // during changes to these runs.
  PackHolds frozen_packs_ ABSL_GUARDED_BY(mutex_);
  v1::ArchiveState archive_state_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<Retrieval>> retrievals_ ABSL_GUARDED_BY(mutex_);  // By id.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_FILE_CATALOG_H_
