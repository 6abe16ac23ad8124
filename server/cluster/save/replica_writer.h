// One node's part of a save: the stripes that it takes puts for.
//
// A stripe's first node chooses the spot of each put, and the client passes that on to the others.
// So all copies are the same bytes, though the nodes never hear from each other. Whether the puts
// are what the ranks declared is for the coordinator to check, at the seal.
#ifndef CKPTD_SERVER_CLUSTER_SAVE_REPLICA_WRITER_H_
#define CKPTD_SERVER_CLUSTER_SAVE_REPLICA_WRITER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/digest.h"
#include "common/status.h"
#include "server/catalog/save_transaction.h"
#include "server/cluster/node/node_context.h"
#include "server/cluster/save/landings.h"

namespace ckptd::server {

class ReplicaWriter final : public PutTarget {
 public:
  static absl::StatusOr<std::shared_ptr<ReplicaWriter>> Create(NodeContext& context,
                                                               cluster::EnlistRequest request);

  const cluster::EnlistRequest& request() const { return request_; }

  absl::StatusOr<PackLocation> FindRoom(int32_t rank, const v1::Request& put,
                                        uint64_t bytes) override;
  void Landed(int32_t rank, const v1::Request& put, const PackLocation& location,
              v1::Reply& reply) override;
  absl::Status WriteFailed(const PackLocation& location, const absl::Status& why) override;

  // The first call makes the packs durable. No put is taken afterwards.
  absl::Status Seal(cluster::SealReply& reply);
  // Once it is sealed.
  absl::StatusOr<std::shared_ptr<File>> OpenLandings();
  // Null unless the stripe is one of its own, and it has not retired.
  LocalStripes::StripeLock LockOf(const std::string& stripe);
  // The save has ended. Deletes what `run` does not record, and leaves the rest to LocalStripes.
  void Retire(const RunState& run);

 private:
  struct Stripe {
    cluster::EnlistRequest::Duty duty;
    LocalStripes::StripeLock stripe_lock;
    PackWriter writer;
    uint64_t placed = 0;
    std::map<std::pair<Id, uint64_t>, uint64_t> ends;  // Of the spots that it was told.
    Digest fingerprint;
  };
  struct Placed {
    PackLocation location;
    bool landed = false;
  };

  ReplicaWriter(NodeContext& context, cluster::EnlistRequest request)
      : context_(context), request_(std::move(request)) {}

  absl::Status CheckAllowance(uint64_t total) const;
  static absl::StatusOr<PackLocation> Follow(Stripe& stripe, const v1::Spot& spot, uint64_t bytes);
  absl::Status Sync() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  NodeContext& context_;
  const cluster::EnlistRequest request_;
  absl::Mutex mutex_;
  Charge memory_ ABSL_GUARDED_BY(mutex_){{&context_.memory}};
  std::map<uint32_t, Stripe> stripes_ ABSL_GUARDED_BY(mutex_);  // By index.
  // Over all stripes, since a gds client knows a pack's file by its number.
  std::map<Id, uint32_t> numbers_ ABSL_GUARDED_BY(mutex_);
  std::map<Digest, Placed> puts_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Landings> landings_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Landings>();
  uint64_t placed_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  std::optional<cluster::SealReply> sealed_ ABSL_GUARDED_BY(mutex_);
};

// Thread-safe.
class ReplicaWriters {
 public:
  explicit ReplicaWriters(NodeContext& context) : context_(context) {}

  absl::Status Enlist(const cluster::EnlistRequest& request);
  absl::StatusOr<std::shared_ptr<ReplicaWriter>> Find(const std::string& checkpoint);
  // Those whose intents are gone.
  void Retire(const ClusterView& view);
  // Takes no more. Returns whether it has none.
  bool Drain();

 private:
  NodeContext& context_;
  absl::Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, std::shared_ptr<ReplicaWriter>> writers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_SAVE_REPLICA_WRITER_H_
