// A gRPC server for connections that someone else has accepted.
#ifndef CKPTD_SERVER_RPC_CALL_SERVER_H_
#define CKPTD_SERVER_RPC_CALL_SERVER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/fd.h"
#include "common/net/tls.h"
#include "server/metrics/events.h"
#include "server/rpc/rpc_server.h"

namespace ckptd::server {

// Serves until it is destroyed. That waits for the calls to be answered.
class CallServer {
 public:
  struct Limits {
    uint64_t buffer_bytes;
    uint64_t request_bytes;
    std::optional<absl::Duration> connection_age;
  };

  // `tls` may be null.
  static absl::StatusOr<std::unique_ptr<CallServer>> Start(std::vector<Method> methods,
                                                           const std::shared_ptr<const Tls>& tls,
                                                           const Limits& limits, Events& events);
  virtual ~CallServer() = default;
  // The connection's calls get `label` as their peer. From one thread only.
  virtual void Take(const Fd& connection, std::string label) = 0;
  virtual void SetServing(bool serving) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_RPC_CALL_SERVER_H_
