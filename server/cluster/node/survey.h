// How a cluster is: its nodes, its copies, and what its runs take.
#ifndef CKPTD_SERVER_CLUSTER_NODE_SURVEY_H_
#define CKPTD_SERVER_CLUSTER_NODE_SURVEY_H_

#include <cstdint>
#include <map>
#include <string>

#include "common/status.h"
#include "server/catalog/steps.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// By node. Without the copies that only wait to be deleted.
std::map<std::string, uint64_t> StoredBytes(const ClusterView& view);
uint32_t SavesOn(const ClusterView& view, const std::string& node);

absl::Status SurveyCluster(NodeContext& context, const Visible& visible, v1::SurveyReply& reply);
absl::Status OverviewOfCluster(NodeContext& context, const Visible& visible,
                               v1::OverviewReply& reply);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_SURVEY_H_
