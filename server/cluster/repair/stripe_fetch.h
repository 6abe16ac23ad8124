// Copying what this node lacks of a stripe from the other nodes.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_

#include <cstdint>
#include <functional>
#include <semaphore>
#include <string>

#include "common/status.h"
#include "server/cluster/node/cluster_manifests.h"
#include "server/cluster/repair/pack_fetch.h"

namespace ckptd::server {

// How many packs a node fetches at once.
inline constexpr int kRepairTransfers = 4;
using RepairTransfers = std::counting_semaphore<kRepairTransfers>;

// Only what the run's checkpoints use is copied. The caller must have the stripe's lock.
absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, RepairTransfers& transfers,
                         const Fetched& fetched);

// Calls `work` for each number below `count`, in order, on up to kRepairTransfers threads.
void SeveralAtOnce(size_t count, const std::function<void(size_t)>& work);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
