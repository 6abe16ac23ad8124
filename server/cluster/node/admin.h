// An operator's changes to a cluster's nodes and copies.
#ifndef CKPTD_SERVER_CLUSTER_NODE_ADMIN_H_
#define CKPTD_SERVER_CLUSTER_NODE_ADMIN_H_

#include "common/status.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

absl::Status AdministerCluster(NodeContext& context, const v1::AdministerRequest& request);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_ADMIN_H_
