// Reading much of another node's file, over a tcp link of its data plane.
#ifndef CKPTD_SERVER_CLUSTER_NODE_PEER_READER_H_
#define CKPTD_SERVER_CLUSTER_NODE_PEER_READER_H_

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "common/layout/ranges.h"
#include "common/status.h"
#include "server/cluster/node/peers.h"

namespace ckptd::server {

// The bytes are aligned for a direct file. A failure ends the reading.
using TakeRange = std::function<absl::Status(size_t index, std::span<std::byte> bytes)>;

// Each range must fit a slot, and for a pack be aligned. Each is taken once, in any order. `which`
// names the file. Little is asked for by calls instead, as is all if the link fails.
absl::Status ReadFromPeer(Peers& peers, const std::string& node, const cluster::ReadRequest& which,
                          std::span<const Range> ranges, const TakeRange& take);

// For all of a file of that size.
Ranges InSlots(uint64_t bytes);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_PEER_READER_H_
