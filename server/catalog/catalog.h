// The committed checkpoints of a store, be that one server's disks or a cluster.
#ifndef CKPTD_SERVER_CATALOG_CATALOG_H_
#define CKPTD_SERVER_CATALOG_CATALOG_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ckptd/control.pb.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/cluster_node.h"
#include "server/catalog/save_transaction.h"
#include "server/catalog/steps.h"

namespace ckptd::server {

// NotFound is always the truth. Where that cannot be known, the answer is Unavailable. Thread-safe.
class Catalog {
 public:
  using Locator = std::function<absl::Status(v1::Placement& placement)>;
  // A reader has checked all of the checkpoint and found it `whole`, or else has met damage.
  // Records that if it is so, and for damage returns which step to use instead.
  using Assessor = std::function<absl::StatusOr<std::string>(bool whole)>;
  // Has these packs brought back from the archive, and returns how many bytes are still to come.
  using Retriever = std::function<absl::StatusOr<uint64_t>(std::span<const uint32_t> packs)>;
  // While it lives, the checkpoint's bytes stay.
  struct Found {
    v1::Checkpoint checkpoint;
    std::shared_ptr<CheckpointReader> reader;
    Assessor assess;
    Locator locate;        // In a cluster, where the reader has only the manifest.
    Retriever bring_back;  // If it is only in the archive.
  };

  virtual ~Catalog() = default;

  virtual absl::StatusOr<SaveTarget> Prepare(const v1::BeginSaveRequest& request) = 0;
  // Does not wait. What the transaction keeps in memory counts against `memory`.
  virtual std::shared_ptr<SaveTransaction> Begin(const v1::BeginSaveRequest& request,
                                                 const SaveTarget& target, const Id& id,
                                                 Charge memory) = 0;
  // For a save whose session is gone: OK if it was committed, and NotFound if it never will be.
  virtual absl::Status Recall(const std::string& run, const std::string& id) = 0;

  virtual absl::StatusOr<Found> Find(const v1::FindRequest& request) = 0;
  virtual absl::Status List(const v1::ListRequest& request, const Visible& visible,
                            v1::ListReply& reply) = 0;
  // Shows `look` the run's steps as they are now. It must be brief, and not call the catalog.
  virtual absl::Status WithSteps(const std::string& run,
                                 const std::function<void(const Steps&)>& look) = 0;
  // Returns how many.
  virtual absl::StatusOr<uint64_t> Remove(const v1::RemoveRequest& request,
                                          const std::string& who) = 0;
  virtual absl::Status Pin(const std::string& run, int64_t step, bool pinned) = 0;

  // For the scrubber: what this server has of the checkpoint. Retention does not wait for this
  // reader, so let go once `Has` is false.
  virtual absl::StatusOr<std::shared_ptr<CheckpointReader>> Peek(const v1::Summary& which) = 0;
  virtual bool Has(const v1::Summary& which) = 0;
  virtual void NoteScrubbed(const v1::Summary& which, bool whole) = 0;
  // A disk has been forgotten. A cluster's node finds out by itself.
  virtual void NoteDiskLost() {}

  // Retries what retention had to skip, and deletes what nobody needs. Call it often.
  virtual void Tidy() = 0;
  virtual absl::Status Survey(const Visible& visible, v1::SurveyReply& reply) = 0;
  // With every quota. Only a cluster's knows of the saves in flight.
  virtual absl::Status Overview(const Visible& visible, v1::OverviewReply& reply) = 0;

  virtual absl::Status TryArchive() { return absl::InvalidArgumentError("it has no --archive"); }

  // Null on a single server.
  virtual ClusterNode* cluster_node() { return nullptr; }
};

inline void DescribeQuotas(const Quotas& quotas, v1::OverviewReply& reply) {
  for (const auto& [prefix, budget] : quotas.by_prefix()) {
    v1::OverviewReply::Quota& quota = *reply.add_quotas();
    quota.set_prefix(prefix);
    quota.set_limit(budget.limit());
    quota.set_used(budget.used());
  }
}

inline uint64_t BytesToReserve(const v1::BeginSaveRequest& request) {
  return request.world_size() == 1 ? std::min(request.reserve_bytes(), kMaxTensorBytes) : 0;
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CATALOG_H_
