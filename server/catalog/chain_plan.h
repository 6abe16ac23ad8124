// Whether a declared shard goes on with a chain of the previous checkpoint, or begins anew.
#ifndef CKPTD_SERVER_CATALOG_CHAIN_PLAN_H_
#define CKPTD_SERVER_CATALOG_CHAIN_PLAN_H_

#include <string>
#include <vector>

#include "ckptd/manifest.pb.h"
#include "server/catalog/previous_checkpoint.h"

namespace ckptd::server {

// Its layers are the declared shard's, or are fit to be taken from the previous checkpoint. It
// points into both.
struct ChainPlan {
  std::string base;  // A digest.
  std::vector<const v1::Difference*> differences;
};

// `previous` may be null.
ChainPlan PlanChain(const v1::Shard& declared, const PreviousCheckpoint* previous);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CHAIN_PLAN_H_
