// Accepting links that come by a socket: over TCP, or from this host.

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/fd.h"
#include "common/id.h"
#include "common/net/acceptor.h"
#include "common/net/address.h"
#include "common/net/link_messages.h"
#include "common/net/socket.h"
#include "common/status.h"
#include "common/wait.h"
#include "server/data/listener.h"
#include "server/data/socket_link.h"

namespace ckptd::server {
namespace {

// Connections that have not said hello yet. The oldest makes room.
constexpr size_t kMaxSilent = 512;
constexpr absl::Duration kSilenceLimit = absl::Seconds(30);
constexpr absl::Duration kShortSilenceLimit = absl::Seconds(2);  // While descriptors are short.
constexpr size_t kMaxHelloBytes = 1024;

class SocketListener final : public Listener {
 public:
  SocketListener(Fd fd, std::vector<v1::Endpoint> endpoints, std::shared_ptr<const Tls> tls,
                 std::unique_ptr<Event> stop, Admit admit, Lanes& lanes)
      : acceptor_(std::move(fd), "links", 0),
        endpoints_(std::move(endpoints)),
        tls_(std::move(tls)),
        stop_(std::move(stop)),
        admit_(std::move(admit)),
        lanes_(lanes),
        thread_([this] { Run(); }) {}
  ~SocketListener() override { stop_->Set(); }

  std::vector<v1::Endpoint> endpoints() const override { return endpoints_; }

 private:
  struct Silent {
    std::optional<Socket> socket;  // Until it has been heard.
    absl::Time since;
  };

  void Run() {
    while (!stop_->is_set()) {
      std::vector<pollfd> fds;
      fds.reserve(silent_.size());
      for (const Silent& one : silent_) {
        fds.push_back({.fd = one.socket->fd(), .events = one.socket->awaited()});
      }
      Fd accepted = acceptor_.Next(fds, {kSilenceLimit, stop_.get()});
      for (size_t i = 0; i < silent_.size(); ++i) {
        if (fds[i].revents != 0) Listen(silent_[i].socket);
      }
      const absl::Duration limit = acceptor_.in_shortage() ? kShortSilenceLimit : kSilenceLimit;
      std::erase_if(silent_, [&](const Silent& one) {
        return !one.socket || SteadyNow() - one.since > limit;
      });
      if (accepted.valid()) Add(Socket(std::move(accepted)));
    }
  }

  void Add(Socket socket) {
    if (tls_ != nullptr && !socket.StartTls(*tls_, "").ok()) return;
    if (silent_.size() == kMaxSilent) silent_.pop_front();
    silent_.push_back({std::move(socket), SteadyNow()});
  }

  // Nothing here waits for a peer, which nobody has vouched for yet.
  void Listen(std::optional<Socket>& socket) {
    const auto message = socket->TryReceiveMessage(kMaxHelloBytes);
    if (message.ok() && !*message) return;
    Socket heard = *std::exchange(socket, std::nullopt);
    if (message.ok()) Hear(std::move(heard), **message);
  }

  void Hear(Socket socket, const std::string& message) {
    const absl::StatusOr<v1::Hello> hello = ParseLinkMessage<v1::Hello>(message);
    absl::StatusOr<std::weak_ptr<const Grant>> grant = hello.ok() ? admit_(*hello) : hello.status();
    if (!grant.ok()) return socket.Send(Refusal(grant.status()), {}, {}).IgnoreError();
    lanes_.Enqueue(endpoints_[0].transport() == kTcp ? NewTcpLink(std::move(socket))
                                                     : NewLocalLink(std::move(socket), *hello),
                   *std::move(grant));
  }

  Acceptor acceptor_;
  const std::vector<v1::Endpoint> endpoints_;
  const std::shared_ptr<const Tls> tls_;
  const std::unique_ptr<Event> stop_;
  const Admit admit_;
  Lanes& lanes_;
  std::deque<Silent> silent_;
  std::jthread thread_;
};

absl::StatusOr<std::unique_ptr<Listener>> ListenOn(Fd fd,
                                                   const std::vector<const char*>& transports,
                                                   const HostPort& where,
                                                   std::shared_ptr<const Tls> tls, Admit admit,
                                                   Lanes& lanes) {
  std::vector<v1::Endpoint> endpoints;
  for (const char* transport : transports) {
    v1::Endpoint& endpoint = endpoints.emplace_back();
    endpoint.set_transport(transport);
    endpoint.set_host(where.host);
    endpoint.set_port(where.port);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  return std::make_unique<SocketListener>(std::move(fd), std::move(endpoints), std::move(tls),
                                          std::move(stop), std::move(admit), lanes);
}

}  // namespace

absl::StatusOr<Fd> BindTcp(const Address& address) {
  Fd fd(socket(address.get()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (fd.valid() && setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
      bind(fd.get(), address.get(), address.length()) == 0 && listen(fd.get(), SOMAXCONN) == 0) {
    return fd;
  }
  const int error = errno;
  const std::string what = "cannot listen on " + address.Numeric().ToString();
  if (error == EACCES) {
    return Error(Code::kInvalidArgument, what, ": this user may not; take a port above 1023");
  }
  if (error != EADDRNOTAVAIL) return ErrnoError(error, what);
  return Error(Code::kInternal, what, ": this host has no such address");
}

absl::StatusOr<std::unique_ptr<Listener>> ListenTcp(Fd fd, std::shared_ptr<const Tls> tls,
                                                    Admit admit, Lanes& lanes) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* const bound = reinterpret_cast<sockaddr*>(&storage);
  if (getsockname(fd.get(), bound, &length) != 0)
    return ErrnoError(errno, "cannot find the data port");
  return ListenOn(std::move(fd), {kTcp}, {"", Address(bound).Numeric().port}, std::move(tls),
                  std::move(admit), lanes);
}

absl::StatusOr<std::unique_ptr<Listener>> ListenLocal(Admit admit, Lanes& lanes) {
  // Random, so that a client on another host finds nothing by that name.
  const std::string name = "ckptd-" + Id::Random().Hex();
  ASSIGN_OR_RETURN(Fd fd, Socket::ListenLocal(name));
  return ListenOn(std::move(fd), {kShm, kGds}, {name, 0}, nullptr, std::move(admit), lanes);
}

}  // namespace ckptd::server
