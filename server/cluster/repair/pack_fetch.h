// Filling a new copy of a pack from the copies on other nodes.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_

#include <string>
#include <vector>

#include "server/catalog/pack_contents.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// Each block is checked against its digest, and taken from whichever node has it right. The first
// of `nodes` is tried first. `file` may be direct.
absl::Status FetchPack(NodeContext& context, const std::vector<std::string>& nodes,
                       const PackContents& pack, const Fetched& fetched, File& file);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_
