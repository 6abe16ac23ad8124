// Becoming a node of a cluster, and staying one.
#ifndef CKPTD_SERVER_CLUSTER_NODE_MEMBERSHIP_H_
#define CKPTD_SERVER_CLUSTER_NODE_MEMBERSHIP_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "common/status.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// The node's directories carry a stamp, which ties them to one cluster and to etcd's history.
class Membership {
 public:
  explicit Membership(NodeContext& context) : context_(context) {}
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  // The node must be stopping.
  ~Membership();

  // Founds the cluster if there is none. It may be repeated while it is Unavailable.
  absl::Status Join(const std::string& address);
  // Notes in the stamp how far etcd has come. From one thread.
  void Stamp();
  void SayStopping() { stopping_ = true; }
  bool stopping() const { return stopping_; }

 private:
  absl::Status Found(Members& members) const;
  absl::Status Enter(Members& members, const std::string& address) const;
  absl::Status ReadStamp();
  absl::Status WriteStamp();
  absl::Status KeepPresent();

  NodeContext& context_;
  std::optional<cluster::Stamp> stamp_;

  std::atomic<bool> stopping_ = false;
  int64_t lease_ = 0;
  absl::Time renewed_at_;
  std::thread thread_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_MEMBERSHIP_H_
