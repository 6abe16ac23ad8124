// Copying what this node lacks of a stripe from the other nodes.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_

#include <semaphore>
#include <string>

#include "common/status.h"
#include "server/cluster/node/cluster_manifests.h"
#include "server/cluster/repair/pack_fetch.h"

namespace ckptd::server {

// How many packs a node fetches at once.
inline constexpr int kRepairTransfers = 4;
using RepairTransfers = std::counting_semaphore<kRepairTransfers>;

// Only what the run's checkpoints use is copied. The caller must have the stripe's lock. With
// `from_archive`, that is tried before the other nodes.
absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, bool from_archive, RepairTransfers& transfers,
                         const Fetched& fetched);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
