// The catalog of a single server, which is its directory of manifests.
//
// A commit follows packs that are already durable:
//
//  1. Write and sync the manifest under a temporary name. A failure here leaves nothing.
//  2. Rename it, and sync the directory. It is now durable, and only now can be found.
//  3. Unlink the manifest that it replaces and those that retention drops, and sync again.
//  4. Let go of their packs. No pack is deleted while a manifest that names it could come back.
//
// After a failed sync of the directory, nobody knows what a restart will find there. So the catalog
// then changes nothing, frees nothing, and gives no answer that a restart could contradict.
#ifndef CKPTD_SERVER_CATALOG_FILE_CATALOG_H_
#define CKPTD_SERVER_CATALOG_FILE_CATALOG_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "server/catalog/catalog.h"
#include "server/catalog/reader.h"
#include "server/catalog/records.h"
#include "server/store/directories.h"

namespace ckptd::server {

class FileCatalog final : public Catalog {
 public:
  struct Options {
    Clock clock;
    // Retention spares what it finds at start-up for this long, so that readers can come back.
    absl::Duration grace;
    absl::Duration reference_age;  // Of the oldest pack that a save may refer to.
    uint64_t cache_bytes;
  };

  // Recovers the directory.
  static absl::StatusOr<std::unique_ptr<FileCatalog>> Open(Disk& disk,
                                                           const Directories& directories,
                                                           Packs& packs, Options options);

  absl::StatusOr<Target> Prepare(const v1::BeginSaveRequest& request) override;
  std::shared_ptr<Intent> Begin(const v1::BeginSaveRequest& request, const Target& target,
                                const Id& id, Charge memory) override;
  absl::Status Recall(const std::string& run, const std::string& id) override;
  absl::StatusOr<Found> Find(const v1::FindRequest& request) override;
  absl::Status List(const v1::ListRequest& request, const Visible& visible,
                    v1::ListReply& reply) override;
  absl::StatusOr<uint64_t> Remove(const std::string& run, std::optional<int64_t> step) override;
  absl::Status Pin(const std::string& run, int64_t step, bool pinned) override;
  absl::StatusOr<std::shared_ptr<Reader>> Peek(const v1::Summary& which) override;
  bool Has(const v1::Summary& which) override;
  void Suspect(const v1::Summary& which) override;
  void Tidy() override;
  absl::Status Survey(const Visible& visible, v1::SurveyReply& reply) override;
  absl::Status Overview(const Visible& visible, v1::OverviewReply& reply) override;

  // Whether no manifest is damaged.
  bool IsSound();

  // For its intents. The run's latest checkpoint, or null if there is none that can be read.
  std::unique_ptr<Base> BaseFor(const std::string& run);
  // The packs must be durable. Unknown if a restart may yet find it committed.
  absl::Status Commit(ManifestContent manifest, PackHolds packs, Charge space,
                      const std::string& replaces);

 private:
  FileCatalog(Disk& disk, const Directories& directories, Packs& packs, Options options)
      : disk_(disk),
        id_(directories.id()),
        directory_(directories.manifests()),
        packs_(packs),
        options_(std::move(options)) {}

  std::string PathOf(const std::string& name) const { return directory_ + "/" + name; }
  absl::Status Recover();
  absl::StatusOr<Manifest> OpenManifest(const Record& record, const std::string& run) const;
  absl::Status Publish(Record record, const std::string& replaces);

  // The rest need `mutex_`.
  const Steps& StepsOf(const std::string& run) const;
  absl::StatusOr<Record*> Lookup(const v1::FindRequest& request);

  absl::StatusOr<Record*> Lookup(const v1::Summary& which);
  void Freeze(const std::string& key, const absl::Status& cause);
  absl::Status Unlink(const std::string& name);
  absl::Status Sync(const std::string& key);
  absl::Status DropReplaced(const std::string& key, Record& record);
  absl::Status Drop(const std::string& key, const std::vector<int64_t>& steps);
  void Retain(const std::string& key);
  bool AnyDamaged() const;

  Disk& disk_;
  const std::string id_;
  const std::string directory_;
  Packs& packs_;
  const Options options_;
  ReadCache cache_{disk_, options_.cache_bytes};

  absl::Mutex mutex_;
  Runs runs_ ABSL_GUARDED_BY(mutex_);                   // None is empty.
  std::set<std::string> owed_ ABSL_GUARDED_BY(mutex_);  // Runs whose retention is unfinished.
  absl::Status frozen_ ABSL_GUARDED_BY(mutex_);         // Set by a failed sync or rename,
  std::string uncertain_ ABSL_GUARDED_BY(mutex_);       // of a change to this run.
  PackHolds frozen_packs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_FILE_CATALOG_H_
