// How a server is to take part in a cluster.
#ifndef CKPTD_SERVER_CLUSTER_NODE_OPTIONS_H_
#define CKPTD_SERVER_CLUSTER_NODE_OPTIONS_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.h"
#include "common/names.h"
#include "common/net/tls.h"

namespace ckptd::server {

struct ClusterOptions {
  std::vector<HostPort> etcd;  // Empty for a single server.
  std::string prefix = "/ckptd/";
  TlsFiles etcd_tls;
  std::optional<uint32_t> replicas;
  std::optional<HostPort> advertise;  // Port 0 stands for the one that it listens on.
  std::string zone;
  std::string peer_authority;
  // Set if the nodes have tokens and no certificates, and so know each other by the tokens' key.
  std::function<std::string()> server_key;
  absl::Duration node_timeout = absl::Seconds(10);
  uint64_t repair_bytes_per_second = 4 * kGiB;  // 0 turns it off.
  absl::Duration repair_delay = absl::Minutes(5);
  uint32_t rebuild = 0;  // From this many nodes.

  // For etcd and for other nodes.
  absl::Duration call_limit() const { return std::max(node_timeout / 3, absl::Seconds(1)); }
};

inline constexpr uint32_t kDefaultReplicas = 2;

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_OPTIONS_H_
