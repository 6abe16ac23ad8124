// A save that this node coordinates.
//
//  1. An intent in etcd names the previous checkpoint, and the save's stripes with their nodes.
//     While it is there, none of those is deleted. Only then are the nodes told to take puts.
//  2. At the seal each node syncs its packs, and the first of each stripe tells what it has.
//  3. The manifest is made here, and fetched and synced by the nodes of its own stripe.
//  4. One transaction turns the intent into the checkpoint's record, if the intent is still there
//     and every stripe, inherited or not, has enough good copies.
#ifndef CKPTD_SERVER_CLUSTER_SAVE_CLUSTER_TRANSACTION_H_
#define CKPTD_SERVER_CLUSTER_SAVE_CLUSTER_TRANSACTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/id.h"
#include "common/status.h"
#include "server/catalog/catalog.h"
#include "server/cluster/node/cluster_manifests.h"
#include "server/cluster/save/striping.h"

namespace ckptd::server {

class ClusterTransaction final : public SaveTransaction {
 public:
  ClusterTransaction(NodeContext& context, ClusterManifests& manifests,
                     v1::BeginSaveRequest request, SaveTarget target, const Id& id, Charge memory);

  absl::Status Open() override;
  PendingCheckpoint& pending() override { return pending_; }
  absl::Status Assigned() override;
  absl::Status Locate(v1::Placement& placement) override;
  absl::Status Commit(const v1::Root& header, const std::optional<v1::Parents>& parents) override;

  // Puts go to each node's ReplicaWriter.
  absl::StatusOr<PackLocation> FindRoom(int32_t rank, const v1::Request& put,
                                        uint64_t bytes) override;
  void Landed(int32_t /*rank*/, const v1::Request& /*put*/, const PackLocation& /*place*/,
              v1::Reply& /*reply*/) override {}

 private:
  struct Stripe : StripePlan {
    std::string id;
  };

  absl::Status Plan();
  absl::Status Record(RunState& run, const Members& members);
  absl::Status Enlist();
  std::vector<std::string> Nodes() const;
  std::unique_ptr<PreviousCheckpoint> FindPrevious();
  // Makes the change if the quotas have room for `bytes` in place of what the intent has charged.
  absl::Status Charging(uint64_t bytes, const MetadataStore::Change& change);
  // Returns the packs.
  absl::StatusOr<std::vector<v1::PackRef>> SealReplicas();
  absl::StatusOr<cluster::CheckpointRecord> StoreManifest(ManifestContent content);
  // Returns the checkpoints that this removes.
  absl::StatusOr<std::vector<Removal>> Publish(const cluster::CheckpointRecord& record,
                                               const std::optional<v1::Parents>& parents,
                                               RunState& run, const Members& members) const;

  NodeContext& context_;
  ClusterManifests& manifests_;
  const v1::BeginSaveRequest request_;
  const SaveTarget target_;
  const Id id_;
  const bool metered_;
  LiveReferences::Token reference_;
  PendingCheckpoint pending_;

  absl::Mutex mutex_;
  std::optional<absl::Status> opened_ ABSL_GUARDED_BY(mutex_);
  uint64_t charged_ ABSL_GUARDED_BY(mutex_) = 0;
  // These do not change once it is open.
  std::vector<Stripe> stripes_;  // The last is the manifest's.
  std::optional<v1::Summary> previous_;
};

// OK if the save was committed. Otherwise it takes its intent away, and is NotFound.
absl::Status RecallIntent(MetadataStore& metadata, const std::string& run, const std::string& id);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_SAVE_CLUSTER_TRANSACTION_H_
