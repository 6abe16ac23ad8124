// What a server does only as a node of a cluster.
#ifndef CKPTD_SERVER_CATALOG_CLUSTER_NODE_H_
#define CKPTD_SERVER_CATALOG_CLUSTER_NODE_H_

#include <memory>
#include <string>

#include "ckptd/control.pb.h"
#include "common/status.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/save_transaction.h"

namespace ckptd::server {

// Thread-safe.
class ClusterNode {
 public:
  // One of the two.
  struct Attached {
    std::shared_ptr<PutTarget> put_target;
    std::shared_ptr<CheckpointReader> reader;
  };

  virtual ~ClusterNode() = default;

  // Its id. Empty until the node has joined.
  virtual std::string cluster() const = 0;
  virtual absl::Status Introduce(v1::PingReply& reply) = 0;
  // To this node's part of a save or a checkpoint.
  virtual absl::StatusOr<Attached> Attach(const v1::AttachRequest& request) = 0;
  virtual absl::Status Administer(const v1::AdministerRequest& request) = 0;
  // Keeps new saves away from this node. Returns whether none of another node's needs it any more.
  virtual bool Drain() = 0;
};

// Empty for a single server, whose `node` is null.
inline std::string ClusterOf(const ClusterNode* node) {
  return node == nullptr ? "" : node->cluster();
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CLUSTER_NODE_H_
