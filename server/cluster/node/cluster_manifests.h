// Manifests, wherever in the cluster their copies are.
#ifndef CKPTD_SERVER_CLUSTER_NODE_CLUSTER_MANIFESTS_H_
#define CKPTD_SERVER_CLUSTER_NODE_CLUSTER_MANIFESTS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// Thread-safe.
class ClusterManifests {
 public:
  explicit ClusterManifests(NodeContext& context) : context_(context) {}

  // It reads from this node's copy if there is one, and turns to another whenever that fails.
  absl::StatusOr<Manifest> Open(const v1::Summary& summary);
  // With `packs`, it can read those that this node has.
  absl::StatusOr<std::shared_ptr<CheckpointReader>> NewReader(const v1::Summary& summary,
                                                              bool packs);
  // For a manifest that no node has. It can read no packs.
  std::shared_ptr<CheckpointReader> NewReaderOf(Manifest manifest);

  // Lets other nodes fetch a manifest that is not committed yet, while the file lives.
  void Offer(const v1::Summary& summary, const std::shared_ptr<File>& file);
  // Makes a durable copy here. `fetched` is told of each piece, and may fail. With `thorough`, all
  // of it is checked, and otherwise its root.
  absl::Status Fetch(const v1::Summary& summary, const std::string& node, bool thorough,
                     const std::function<absl::Status(uint64_t bytes)>& fetched);
  // One that is offered, or else this node's copy.
  absl::StatusOr<std::shared_ptr<File>> OpenHere(const v1::Summary& summary);

 private:
  struct Shared {
    Manifest manifest;
    CheckpointReader::Parts parts;
  };

  absl::StatusOr<std::shared_ptr<Shared>> OpenShared(const v1::Summary& summary);

  NodeContext& context_;
  ReadCache cache_{context_.packs, context_.cache_bytes};
  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<Shared>> open_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::weak_ptr<File>> offered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_CLUSTER_MANIFESTS_H_
