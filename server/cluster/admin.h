// What an operator asks of a cluster: how it is, and changes to its nodes.
#ifndef CKPTD_SERVER_CLUSTER_ADMIN_H_
#define CKPTD_SERVER_CLUSTER_ADMIN_H_

#include "common/status.h"
#include "server/catalog/steps.h"
#include "server/cluster/site.h"

namespace ckptd::server {

absl::Status SurveyCluster(Site& site, const Visible& visible, v1::SurveyReply& reply);
absl::Status OverviewOfCluster(Site& site, const Visible& visible, v1::OverviewReply& reply);
absl::Status AdministerCluster(Site& site, const v1::AdministerRequest& request);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_ADMIN_H_
