// The order of a run's checkpoints by a metric.
#ifndef CKPTD_SERVER_CATALOG_RANKING_H_
#define CKPTD_SERVER_CATALOG_RANKING_H_

#include <vector>

#include "server/catalog/records.h"

namespace ckptd::server {

// The best first, and of equals the earliest. It leaves out those that lack the rule's metric, or
// whose value is NaN.
std::vector<const Record*> BestFirst(const Steps& steps, const v1::KeepRules& rules);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_RANKING_H_
