// The catalog of a cluster, as one of its nodes serves it.
#ifndef CKPTD_SERVER_CLUSTER_CLUSTER_CATALOG_H_
#define CKPTD_SERVER_CLUSTER_CLUSTER_CATALOG_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/names.h"
#include "common/status.h"
#include "server/catalog/catalog.h"
#include "server/cluster/cluster_archive.h"
#include "server/cluster/node/membership.h"
#include "server/cluster/node/metadata_collector.h"
#include "server/cluster/peer_files.h"
#include "server/cluster/repair/auditor.h"
#include "server/cluster/save/replica_writer.h"

namespace ckptd::server {

class ClusterCatalog final : public Catalog, public ClusterNode {
 public:
  // `tls` is the server's own. Nothing is asked of etcd yet.
  static absl::StatusOr<std::unique_ptr<ClusterCatalog>> Open(ServerResources resources,
                                                              ClusterOptions options,
                                                              const TlsFiles& tls);
  ~ClusterCatalog() override { context_.stop.Notify(); }

  // What other nodes call. They must be served, at `address`, before Join.
  std::vector<Method> PeerMethods(Tickets& tickets, uint16_t data_port);
  absl::Status Join(const HostPort& address);
  ArchiveRecords& archive_records() { return archive_; }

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
  // That was only this node's copy. A file that failed has been marked, and an audit records that.
  void NoteScrubbed(const v1::Summary& which, bool whole) override;
  void Tidy() override;
  absl::Status Survey(const Visible& visible, v1::SurveyReply& reply) override;
  absl::Status Overview(const Visible& visible, v1::OverviewReply& reply) override;

  ClusterNode* cluster_node() override { return this; }

  std::string cluster() const override { return context_.metadata.cluster_id(); }
  absl::Status Introduce(v1::PingReply& reply) override;
  absl::StatusOr<Attached> Attach(const v1::AttachRequest& request) override;
  absl::Status Administer(const v1::AdministerRequest& request) override;
  bool Drain() override;

 private:
  ClusterCatalog(ServerResources resources, ClusterOptions options,
                 const std::shared_ptr<const Tls>& etcd_tls, std::shared_ptr<const Tls> peer_tls)
      : context_(std::move(resources), std::move(options), etcd_tls, std::move(peer_tls)) {}

  absl::Status Report();
  // In a rebuild, once all nodes have reported: says which packs this one has of their checkpoints.
  void FinishRebuild();
  // Returns which step to use instead.
  absl::StatusOr<std::string> SetDamaged(const v1::Summary& summary, bool manifest, bool packs);
  absl::StatusOr<std::string> Assess(const CheckpointReader& reader, bool whole);
  absl::Status Locate(const v1::Root& root, v1::Placement& placement);

  NodeContext context_;
  ClusterManifests manifests_{context_};
  ClusterArchive archive_{context_, manifests_};
  ReplicaWriters writers_{context_};
  PeerFiles peer_files_{context_, manifests_, writers_};
  MetadataCollector collector_{context_};
  Auditor auditor_{context_, manifests_};
  Membership membership_{context_};
  absl::Time polled_at_;
  absl::Time audit_deadline_ = absl::InfiniteFuture();
  std::vector<std::jthread> threads_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_CLUSTER_CATALOG_H_
