// Unary gRPC calls on a fixed number of threads. gRPC's synchronous server starts a thread for each
// call that it has, and thousands of ranks call at once.
#ifndef CKPTD_SERVER_RPC_RPC_SERVER_H_
#define CKPTD_SERVER_RPC_RPC_SERVER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/fd.h"
#include "common/names.h"
#include "common/net/tls.h"
#include "google/protobuf/message.h"
#include "server/metrics/events.h"

namespace ckptd::server {

// It must be answered once, from any thread, and is not to be touched afterwards.
class Call {
 public:
  virtual ~Call() = default;
  virtual absl::string_view header(const char* name) const = 0;
  // What the connection's Admission has named it.
  virtual const std::string& peer() const = 0;
  virtual absl::string_view request() = 0;
  virtual bool cancelled() const = 0;
  virtual void Answer(const absl::Status& status, const google::protobuf::Message& reply) = 0;
};

struct Method {
  // Calls of one pool cannot hold up those of another.
  enum class Pool {
    kNone,  // It never waits for a disk, and runs on the thread that takes the calls.
    kDeclarations,
    kGeneral,
    kChanges,    // They wait for a sync, and for each other's within a run.
    kPeers,      // Calls from other nodes.
    kSlowPeers,  // Those that sync files, or make calls of their own.
    kArchive,    // Those that wait for the archive.
  };

  std::string path;
  Pool pool;
  std::function<void(Call& call)> handle;
};

// Judges a new connection, and names who is at its other end. With PermissionDenied, each of its
// calls gets that answer. Any other failure closes it.
using Admission = std::function<absl::StatusOr<std::string>(int connection)>;

// Serves until it is destroyed. That waits for the calls to be answered.
class RpcServer {
 public:
  // `listener` is a non-blocking TCP socket. `tls` may be null. Past `buffer_bytes` of calls that
  // wait, gRPC slows and then drops them. Reflection lists the control service.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Fd listener, Admission admission,
                                                          const std::shared_ptr<const Tls>& tls,
                                                          std::vector<Method> methods,
                                                          uint64_t buffer_bytes, Events& events);
  virtual ~RpcServer() = default;
  virtual uint16_t port() const = 0;
  // What gRPC's health service says. At first it is false.
  virtual void SetServing(bool serving) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_RPC_RPC_SERVER_H_
