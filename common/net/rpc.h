// Making unary gRPC calls, with no generated stubs.
#ifndef CKPTD_COMMON_NET_RPC_H_
#define CKPTD_COMMON_NET_RPC_H_

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/names.h"
#include "common/net/tls.h"
#include "common/status.h"
#include "common/wait.h"
#include "google/protobuf/message.h"

namespace ckptd {

// To one address. It connects when it is used. Thread-safe.
class RpcChannel {
 public:
  using Headers = std::vector<std::pair<std::string, std::string>>;
  struct Answer {
    absl::Status status;
    bool from_server;  // Otherwise the server may or may not have acted on the call.
  };

  // `what` is for messages. `tls` may be null.
  RpcChannel(std::string what, HostPort server, std::shared_ptr<const Tls> tls);
  RpcChannel(const RpcChannel&) = delete;
  RpcChannel& operator=(const RpcChannel&) = delete;
  ~RpcChannel();

  const HostPort& server() const { return server_; }
  // Every failure that is neither ckptd's answer nor the cancel check's is Unavailable, but for
  // the refusal to send an authorization header without TLS.
  Answer Call(const std::string& method, const Headers& headers,
              const google::protobuf::Message& request, google::protobuf::Message& reply,
              absl::Duration limit, const CancelCheck& cancel_check);

 private:
  struct Stub;

  absl::StatusOr<std::shared_ptr<Stub>> Connect();

  const std::string what_;
  const HostPort server_;
  const std::shared_ptr<const Tls> tls_;
  absl::Mutex mutex_;
  std::shared_ptr<Stub> stub_ ABSL_GUARDED_BY(mutex_);
};

// The path of the service's method that takes this kind of request.
std::string MethodFor(absl::string_view service, const google::protobuf::Descriptor& request);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_RPC_H_
