// Filling a new copy of a pack from the copies on other nodes.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/layout/extents.h"
#include "common/limits.h"
#include "server/catalog/manifest.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// Told of the bytes as they come, by several threads. A failure ends the work.
using Fetched = std::function<absl::Status(uint64_t bytes)>;

inline constexpr uint64_t kMostBlockRunBytes = kSlotBytes / 8;

// Whole blocks that follow one another.
struct BlockRun {
  PackRead read;
  const Manifest* manifest;
};

struct WantedPack {
  Id id;
  uint64_t length = 0;
  uint64_t bytes = 0;
  std::map<uint64_t, BlockRun> block_runs;  // By offset in the pack.
};

// Each block is checked against its digest, and taken from whichever node has it right. The first
// of `nodes` is tried first. `file` may be direct.
absl::Status FetchPack(NodeContext& context, const std::vector<std::string>& nodes,
                       const WantedPack& pack, const Fetched& fetched, File& file);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_PACK_FETCH_H_
