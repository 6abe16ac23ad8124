// Calls to one server's control plane.
#ifndef CKPTD_CLIENT_CONTROL_SERVER_STUB_H_
#define CKPTD_CLIENT_CONTROL_SERVER_STUB_H_

#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "client/control/credentials.h"
#include "client/control/folder.h"
#include "client/control/local_server.h"
#include "common/names.h"
#include "common/net/rpc.h"
#include "common/status.h"

namespace ckptd::client {

// Marks the failure to reach one node of a cluster, which says less than any node's answer.
inline constexpr char kNodeSilence[] = "silence";

// Thread-safe.
class ServerStub {
 public:
  using Answer = RpcChannel::Answer;

  // With a folder, calls go to whichever port its server has at the time.
  ServerStub(HostPort server, absl::Duration timeout, Credentials credentials = {},
             Folder* folder = nullptr);

  const HostPort& server() const { return server_; }
  const std::shared_ptr<const Tls>& tls() const { return credentials_.tls; }
  absl::Duration timeout() const { return timeout_; }
  // How long the server may be silent. In a cluster that leaves time to turn to other nodes.
  absl::Duration silence_limit() const;
  // When it last gave no answer, or could not tell.
  absl::Time last_failed() const;

  // From now on, a server that is not a node of this cluster is Unavailable.
  void ExpectCluster(const std::string& id);

  // The method is the one that takes this kind of request. No answer in time is Unavailable.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& reply,
                    const CancelCheck& cancel_check = {});
  Answer Try(const google::protobuf::Message& request, google::protobuf::Message& reply,
             absl::Duration limit, const CancelCheck& cancel_check);

 private:
  struct Channel {
    RpcChannel rpc;
    LocalServerCheck local_server{rpc.server()};
  };

  absl::StatusOr<std::shared_ptr<Channel>> ChannelFor(const google::protobuf::Message& request,
                                                      absl::Duration limit,
                                                      const CancelCheck& cancel_check);
  Answer TryOnce(const google::protobuf::Message& request, google::protobuf::Message& reply,
                 absl::Duration limit, const CancelCheck& cancel_check, std::string& token);

  const absl::Duration timeout_;
  const Credentials credentials_;
  const HostPort server_;
  Folder* const folder_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);
  std::string token_ ABSL_GUARDED_BY(mutex_) = credentials_.token;
  std::string cluster_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_failed_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_SERVER_STUB_H_
