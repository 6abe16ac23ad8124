// Dividing a save among the nodes.
#ifndef CKPTD_SERVER_CLUSTER_SAVE_STRIPING_H_
#define CKPTD_SERVER_CLUSTER_SAVE_STRIPING_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ckptd::server {

struct StripePlan {
  std::vector<std::string> nodes;  // Distinct.
  double weight;                   // Its share of the bytes.
};

struct NodeRoom {
  uint64_t free_bytes;
  std::string zone;
};

// There must be at least `replicas` nodes. Each gets bytes in proportion to its free space, up to
// one copy of everything. No zone gets more copies of a stripe than it must. There are no more
// stripes than nodes, and at most kMaxStripes.
std::vector<StripePlan> PlanStripes(const std::map<std::string, NodeRoom>& nodes, uint32_t replicas,
                                    uint64_t seed);

// So that an intent, and a commit, is one transaction.
inline constexpr size_t kMaxStripes = 120;

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_SAVE_STRIPING_H_
