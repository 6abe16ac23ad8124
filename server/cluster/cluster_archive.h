// What a cluster's catalog does for an archive.
//
// One node is in charge of the archive, and has the nodes that hold a checkpoint's packs send them.
// A checkpoint that is only in the archive uses no stripes. To bring it back, its record names them
// again, first the manifest's and then the rest, and repair fetches them.
#ifndef CKPTD_SERVER_CLUSTER_CLUSTER_ARCHIVE_H_
#define CKPTD_SERVER_CLUSTER_CLUSTER_ARCHIVE_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "server/archive/remote/archived_manifests.h"
#include "server/catalog/archive_records.h"
#include "server/cluster/node/cluster_manifests.h"

namespace ckptd::server {

class ClusterArchive final : public ArchiveRecords {
 public:
  ClusterArchive(NodeContext& context, ClusterManifests& manifests)
      : context_(context), manifests_(manifests) {}

  std::string store_id() const override { return context_.metadata.cluster_id(); }
  bool IsInChargeOfArchive() const override;
  v1::ArchiveState archive_state() override;
  absl::Status ChangeArchiveState(const std::function<void(v1::ArchiveState&)>& change) override;
  uint64_t changes() const override { return context_.metadata.changes(); }
  absl::StatusOr<Snapshot> TakeSnapshot() override;
  absl::Status SendPacks(const CheckpointReader& reader, const PacksToSend& packs,
                         const PackSent& sent, const CancelCheck& cancel_check) override;
  absl::Status MarkArchived(const v1::Root& entry) override;
  absl::Status MarkNotArchived(const v1::Summary& which) override;
  absl::Status MarkIncomplete(const v1::Summary& which) override;
  absl::Status Adopt(const v1::Root& entry, bool pinned) override;
  absl::Status ForgetRemoved(const v1::Summary& which) override;
  bool Evict(std::span<const v1::Summary> which) override;

  // For the node that is in charge.
  absl::Status SendOwnPacks(const cluster::ArchiveRequest& request);

  // These two are for a reader of a checkpoint that is only in the archive.
  absl::StatusOr<std::shared_ptr<CheckpointReader>> NewReader(const v1::Summary& summary);
  // Returns how many bytes are still to come.
  absl::StatusOr<uint64_t> BringBack(const Manifest& manifest);
  void Tidy() { archived_manifests_.Tidy(); }

 private:
  // NotFound if it has no record.
  absl::Status ChangeRecord(const v1::Summary& which,
                            const std::function<void(cluster::CheckpointRecord&)>& change);

  NodeContext& context_;
  ClusterManifests& manifests_;
  ArchivedManifests archived_manifests_{context_.archive, context_.directories.manifests()};
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_CLUSTER_ARCHIVE_H_
