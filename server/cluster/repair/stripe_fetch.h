// Copying what this node lacks of a stripe from the other nodes.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_

#include <cstdint>
#include <functional>
#include <string>

#include "common/status.h"
#include "server/cluster/node/cluster_manifests.h"

namespace ckptd::server {

// Told of the bytes as they come. A failure ends the work.
using Fetched = std::function<absl::Status(uint64_t bytes)>;

// Each block is checked against its digest, and taken from whichever copy has it right. Only what
// the run's checkpoints use is copied. The caller must have the stripe's lock.
absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, const Fetched& fetched);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_STRIPE_FETCH_H_
