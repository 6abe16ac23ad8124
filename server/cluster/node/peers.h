// Calls between the nodes of a cluster.
//
// Each node publishes a secret in etcd. A call to it, and its reply, carry an HMAC made with that
// secret. So only those who can read the cluster's keys in etcd are nodes. If the nodes know each
// other by the key in the file of tokens, the HMAC takes that key as well.
#ifndef CKPTD_SERVER_CLUSTER_NODE_PEERS_H_
#define CKPTD_SERVER_CLUSTER_NODE_PEERS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/id.h"
#include "common/net/rpc.h"
#include "common/net/socket.h"
#include "common/status.h"
#include "server/cluster/metadata/metadata_store.h"
#include "server/cluster/node/options.h"
#include "server/rpc/rpc_server.h"

namespace ckptd::server {

// Thread-safe.
class Peers {
 public:
  using Message = google::protobuf::Message;

  Peers(const cluster::Owner& self, MetadataStore& metadata, const ClusterOptions& options,
        std::shared_ptr<const Tls> tls)
      : self_(self), metadata_(metadata), options_(options), tls_(std::move(tls)) {}

  const std::string& secret() const { return secret_; }

  // Failures name the node. One that is down, or does not answer in time, is Unavailable.
  absl::Status Call(const std::string& node, const Message& request, Message& reply);
  // Waits for as long as etcd says that the node is up.
  absl::Status CallPatiently(const std::string& node, const Message& request, Message& reply,
                             const CancelCheck& cancel_check = {});

  // A tcp link that has its lane, for FILE requests.
  absl::StatusOr<Socket> OpenLink(const std::string& node);
  WaitLimits link_limits() const { return {options_.node_timeout}; }
  // For the tickets of the caller's links to a node that has published this secret.
  std::string LinkKey(const std::string& published, const cluster::Owner& caller) const;

  template <typename Request, typename Reply>
  Method Serve(Method::Pool pool,
               std::function<absl::Status(const Request&, Reply&)> handle) const {
    return MethodOf(pool, Request::default_instance(), Reply::default_instance(),
                    [handle = std::move(handle)](const Message& request, Message& reply) {
                      return handle(static_cast<const Request&>(request),
                                    static_cast<Reply&>(reply));
                    });
  }

 private:
  absl::Status Call(const std::string& node, const Message& request, Message& reply, bool patient,
                    const CancelCheck& callers_check);
  Method MethodOf(Method::Pool pool, const Message& request_type, const Message& reply_type,
                  std::function<absl::Status(const Message&, Message&)> handle) const;
  // What the HMACs are made with, for a node that has published this.
  std::string KeyFor(const std::string& published) const;
  absl::StatusOr<RpcChannel*> ChannelTo(const std::string& address);

  const cluster::Owner& self_;
  MetadataStore& metadata_;
  const ClusterOptions& options_;
  const std::shared_ptr<const Tls> tls_;
  const std::string secret_ = Id::Random().Bytes() + Id::Random().Bytes();
  absl::Mutex mutex_;
  std::map<std::string, RpcChannel> channels_ ABSL_GUARDED_BY(mutex_);
};

// All at once. Returns the first failure.
absl::Status ForEachNode(const std::vector<std::string>& nodes,
                         const std::function<absl::Status(const std::string& node)>& work);

// Of those that are up.
std::map<std::string, absl::StatusOr<cluster::StatusReply>> AskForStatus(Peers& peers,
                                                                         const Members& members);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_PEERS_H_
