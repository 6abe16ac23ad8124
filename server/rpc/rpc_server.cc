#include "server/rpc/rpc_server.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "common/limits.h"
#include "common/net/acceptor.h"
#include "common/net/address.h"
#include "common/net/socket_owner.h"
#include "common/status.h"
#include "google/protobuf/empty.pb.h"
#include "server/rpc/call_server.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kLeastBufferBytes = 16 * kMiB;
constexpr CallServer::Limits kLimitsForRefused = {16 * kMiB, 64 * kKiB, absl::Seconds(2)};
// New connections leave these to the clients that are in, and to the Admission.
constexpr int kSpareDescriptors = 16;

// The same methods, each of which answers with the reason that its connection was labelled with.
std::vector<Method> Refusals(std::vector<Method> methods) {
  for (Method& method : methods) {
    method.pool = Method::Pool::kNone;
    method.handle = [](Call& call) {
      call.Answer(absl::PermissionDeniedError(call.peer()), google::protobuf::Empty());
    };
  }
  return methods;
}

// gRPC's own loop stops accepting for good once descriptors have run out, and shows nobody the
// socket. A connection that is refused goes to a second server, so that no call on it can be taken
// for one of a later connection from the same port.
class AcceptingServer final : public RpcServer {
 public:
  AcceptingServer(Fd listener, Admission admission)
      : acceptor_(std::move(listener), "connections", kSpareDescriptors),
        admission_(std::move(admission)) {}
  ~AcceptingServer() override {
    if (stop_ != nullptr) stop_->Set();
  }

  absl::Status Serve(const std::shared_ptr<const Tls>& tls, std::vector<Method> methods,
                     uint64_t buffer_bytes, Events& events) {
    ASSIGN_OR_RETURN(const Address bound, LocalEndOf(acceptor_.fd()));
    port_ = bound.Numeric().port;
    // gRPC aborts if it cannot make the descriptors that it polls with.
    RETURN_IF_ERROR(CheckFreeDescriptors(acceptor_.fd(), 2 * kSpareDescriptors));
    const CallServer::Limits limits{std::max(buffer_bytes, kLeastBufferBytes), kMaxRequestBytes};
    ASSIGN_OR_RETURN(refused_,
                     CallServer::Start(Refusals(methods), tls, kLimitsForRefused, events));
    ASSIGN_OR_RETURN(admitted_, CallServer::Start(std::move(methods), tls, limits, events));
    ASSIGN_OR_RETURN(stop_, Event::Create());
    thread_ = std::jthread([this] { Run(); });
    return absl::OkStatus();
  }

  uint16_t port() const override { return port_; }

  void SetServing(bool serving) override {
    admitted_->SetServing(serving);
    refused_->SetServing(serving);
  }

 private:
  void Run() {
    while (!stop_->is_set()) {
      const Fd connection = acceptor_.Next({}, {absl::Hours(1), stop_.get()});
      if (!connection.valid()) continue;
      absl::StatusOr<std::string> name = admission_(connection.get());
      if (name.ok()) {
        admitted_->Take(connection, *std::move(name));
      } else if (absl::IsPermissionDenied(name.status())) {
        refused_->Take(connection, std::string(name.status().message()));
      }
    }
  }

  std::unique_ptr<CallServer> refused_;
  std::unique_ptr<CallServer> admitted_;
  Acceptor acceptor_;
  const Admission admission_;
  uint16_t port_ = 0;
  std::unique_ptr<Event> stop_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Fd listener, Admission admission,
                                                            const std::shared_ptr<const Tls>& tls,
                                                            std::vector<Method> methods,
                                                            uint64_t buffer_bytes, Events& events) {
  auto server = std::make_unique<AcceptingServer>(std::move(listener), std::move(admission));
  RETURN_IF_ERROR(server->Serve(tls, std::move(methods), buffer_bytes, events));
  return server;
}

}  // namespace ckptd::server
