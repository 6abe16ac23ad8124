// Putting the checkpoints that a node comes with into etcd: those of a single server that founds a
// cluster, or of every node once etcd has been lost.
#ifndef CKPTD_SERVER_CLUSTER_NODE_ADOPTION_H_
#define CKPTD_SERVER_CLUSTER_NODE_ADOPTION_H_

#include <string>

#include "common/status.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// Leaves the directories as a single server would after a restart. Fails if a manifest is damaged,
// since a cluster could not tell which packs it needs.
absl::Status TidySingleStore(const ServerResources& resources);

// Its copies are recorded as lacking, for an audit to judge. It may be repeated.
absl::Status ReportCheckpoints(NodeContext& context);

// For people: what is wrong with a checkpoint that is withheld; and what to do.
std::string WhyWithheld(const cluster::CheckpointRecord& record);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_ADOPTION_H_
