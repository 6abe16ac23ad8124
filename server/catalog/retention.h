// Which of a run's checkpoints are no longer wanted. A single server and a cluster both ask here.
#ifndef CKPTD_SERVER_CATALOG_RETENTION_H_
#define CKPTD_SERVER_CATALOG_RETENTION_H_

#include <vector>

#include "server/catalog/audit_log.h"
#include "server/catalog/records.h"

namespace ckptd::server {

// Oldest first. Each is removed once nobody reads it. Only sound checkpoints count as kept.
std::vector<Removal> Expired(const Steps& steps);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_RETENTION_H_
