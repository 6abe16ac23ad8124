// What other nodes may read of this one: packs, manifests, and where a save's puts have landed.
#ifndef CKPTD_SERVER_CLUSTER_PEER_FILES_H_
#define CKPTD_SERVER_CLUSTER_PEER_FILES_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "server/cluster/node/cluster_manifests.h"
#include "server/cluster/save/replica_writer.h"
#include "server/control/tickets.h"

namespace ckptd::server {

// Thread-safe.
class PeerFiles {
 public:
  PeerFiles(NodeContext& context, ClusterManifests& manifests, ReplicaWriters& writers)
      : context_(context), manifests_(manifests), writers_(writers) {}

  absl::Status Read(const cluster::ReadRequest& request, cluster::ReadReply& reply);
  // Lets the caller's links in.
  void Admit(const cluster::Owner& caller, Tickets& tickets);

 private:
  absl::StatusOr<PeerFile> Open(const cluster::ReadRequest& which, Disk::Mode mode);

  NodeContext& context_;
  ClusterManifests& manifests_;
  ReplicaWriters& writers_;
  absl::Mutex mutex_;
  // By node, with its key.
  std::map<std::string, std::pair<std::string, std::shared_ptr<const Grant>>> grants_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_PEER_FILES_H_
