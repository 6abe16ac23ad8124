// A catalog that has an archive. It runs the work on that, and until it has read the archive, it
// gives no answer that the archive could contradict.
#ifndef CKPTD_SERVER_ARCHIVE_ARCHIVED_CATALOG_H_
#define CKPTD_SERVER_ARCHIVE_ARCHIVED_CATALOG_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "server/archive/archiver.h"
#include "server/archive/ownership.h"
#include "server/catalog/catalog.h"

namespace ckptd::server {

class ArchivedCatalog final : public Catalog {
 public:
  // `records` are the catalog's own. `node` is this server's id.
  ArchivedCatalog(std::unique_ptr<Catalog> catalog, ArchiveRecords& records, Archive& archive,
                  PackStore& packs, const std::string& node, absl::Duration poll);
  ~ArchivedCatalog() override;

  // In a cluster, once the node has joined.
  void Start();

  absl::StatusOr<SaveTarget> Prepare(const v1::BeginSaveRequest& request) override;
  absl::StatusOr<Found> Find(const v1::FindRequest& request) override;
  absl::Status List(const v1::ListRequest& request, const Visible& visible,
                    v1::ListReply& reply) override;
  absl::Status WithSteps(const std::string& run,
                         const std::function<void(const Steps&)>& look) override;
  absl::StatusOr<uint64_t> Remove(const v1::RemoveRequest& request,
                                  const std::string& who) override;
  absl::Status Pin(const std::string& run, int64_t step, bool pinned) override;
  absl::Status Survey(const Visible& visible, v1::SurveyReply& reply) override;
  absl::Status Overview(const Visible& visible, v1::OverviewReply& reply) override;
  absl::Status TryArchive() override;

  std::shared_ptr<SaveTransaction> Begin(const v1::BeginSaveRequest& request,
                                         const SaveTarget& target, const Id& id,
                                         Charge memory) override {
    return catalog_->Begin(request, target, id, std::move(memory));
  }
  absl::Status Recall(const std::string& run, const std::string& id) override {
    return catalog_->Recall(run, id);
  }
  absl::StatusOr<std::shared_ptr<CheckpointReader>> Peek(const v1::Summary& which) override {
    return catalog_->Peek(which);
  }
  bool Has(const v1::Summary& which) override { return catalog_->Has(which); }
  void NoteScrubbed(const v1::Summary& which, bool whole) override {
    catalog_->NoteScrubbed(which, whole);
  }
  void NoteDiskLost() override { catalog_->NoteDiskLost(); }
  void Tidy() override { catalog_->Tidy(); }
  ClusterNode* cluster_node() override { return catalog_->cluster_node(); }

 private:
  // Unavailable until the catalog has all that the archive has.
  absl::Status CheckRead();
  // Likewise, but a run that has checkpoints here must not wait for an archive that is down.
  absl::Status CheckRead(const std::string& run);
  absl::Status Describe(const Visible& visible, v1::ArchiveStatus& status);
  bool MakeRoom(size_t round);

  const std::unique_ptr<Catalog> catalog_;
  ArchiveRecords& records_;
  Archive& archive_;
  PackStore& packs_;
  Ownership ownership_;
  Archiver archiver_;
  absl::Notification stop_;
  std::vector<std::jthread> threads_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_ARCHIVED_CATALOG_H_
