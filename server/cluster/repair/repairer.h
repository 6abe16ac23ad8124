// Bringing stripes back to their number of copies. Each node decides for itself what to fetch, by
// rules that make the nodes choose different work.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_REPAIRER_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_REPAIRER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/status.h"
#include "server/cluster/metadata/rules.h"
#include "server/cluster/node/cluster_manifests.h"
#include "server/cluster/repair/stripe_fetch.h"

namespace ckptd::server {

// A copy is recorded as lacking before its first file is made, and as good after its last is
// synced. Not thread-safe.
class Repairer {
 public:
  // Restores wait for the stripes that come back from the archive, so those have one of their own.
  enum class Task { kRepairs, kReturns };

  Repairer(NodeContext& context, ClusterManifests& manifests, Task task)
      : context_(context), manifests_(manifests), task_(task) {}

  void Pass();

 private:
  struct Wait {
    absl::Time since;  // It was first seen to be short.
    absl::Time next_try = absl::InfinitePast();
    absl::Duration pause;
  };

  Shortage ShortageIn(const RunState& run, const std::string& stripe, const Members& members) const;
  bool IsMine(const RunState& run, const std::string& stripe, const Members& members) const;
  // Returns the records with this node's copy in them. Cancelled if it is not to fetch that now.
  absl::StatusOr<RunView> Claim(const std::string& run, const std::string& stripe);
  // Cancelled unless it is lacking.
  absl::Status ChangeOwnCopy(const std::string& run, const std::string& stripe,
                             const std::function<void(Copy&)>& change);
  absl::Status Repair(const std::string& run, const std::string& stripe);
  // Waits until the rate allows the bytes. Fails if the copy is no longer wanted.
  absl::Status Throttle(const std::string& run, const std::string& stripe, uint64_t bytes);

  NodeContext& context_;
  ClusterManifests& manifests_;
  const Task task_;
  std::shared_ptr<const Members> members_;
  std::map<std::string, absl::Time> down_since_;
  std::map<std::string, RunView> healthy_;
  std::map<std::string, Wait> waits_;  // By stripe.
  RepairTransfers transfers_{kRepairTransfers};
  absl::Mutex mutex_;
  absl::Time throttled_until_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_REPAIRER_H_
