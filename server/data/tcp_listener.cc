// Links over TCP: the bytes of a put follow its request, and those of a get its reply.

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/clock.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/link_messages.h"
#include "common/log.h"
#include "common/socket.h"
#include "common/status.h"
#include "common/wait.h"
#include "server/data/listener.h"

namespace ckptd::server {
namespace {

// Connections that have not said hello yet. The oldest makes room.
constexpr size_t kMaxSilent = 512;
constexpr absl::Duration kSilenceLimit = absl::Seconds(30);
// A hello is one small segment, so the rest of one does not keep the listener waiting.
constexpr absl::Duration kBrief = absl::Milliseconds(100);

class TcpLink final : public Link {
 public:
  explicit TcpLink(Socket socket) : socket_(std::move(socket)) {}

  absl::Status Welcome(std::span<std::byte> slots, const Patience& patience) override {
    within_message_ = patience;
    v1::Welcome welcome;
    welcome.set_slots(slots.size() / kSlotBytes);
    return socket_.Send(welcome.SerializeAsString(), {}, patience);
  }

  absl::StatusOr<std::optional<std::string>> Receive(const Patience& patience,
                                                     int wake_fd) override {
    std::array<pollfd, 2> fds = {
        {{.fd = socket_.fd(), .events = POLLIN}, {.fd = wake_fd, .events = POLLIN}}};
    RETURN_IF_ERROR(Poll(fds, patience).status());
    if (fds[0].revents == 0) return std::nullopt;
    return socket_.ReceiveMessage(within_message_);
  }

  absl::Status Fill(const Pieces& pieces, const Patience& patience) override {
    return socket_.ReceivePayload(pieces, patience);
  }

  absl::Status Send(const v1::Reply& reply, const Pieces& pieces,
                    const Patience& patience) override {
    return socket_.Send(reply.SerializeAsString(), pieces, patience);
  }

 private:
  Socket socket_;
  Patience within_message_;
};

class TcpListener final : public Listener {
 public:
  TcpListener(Fd fd, uint16_t port, std::unique_ptr<Event> stop, Admit admit, Lanes& lanes)
      : fd_(std::move(fd)),
        port_(port),
        stop_(std::move(stop)),
        admit_(std::move(admit)),
        lanes_(lanes),
        thread_([this] { Run(); }) {}
  ~TcpListener() override { stop_->Set(); }

  std::vector<v1::Endpoint> endpoints() const override {
    v1::Endpoint endpoint;
    endpoint.set_transport(kTcp);
    endpoint.set_port(port_);
    return {endpoint};
  }

 private:
  struct Silent {
    Fd fd;
    absl::Time since;
  };

  void Run() {
    while (!stop_->is_set()) {
      std::vector<pollfd> fds;
      fds.reserve(silent_.size() + 1);
      for (const Silent& one : silent_) fds.push_back({.fd = one.fd.get(), .events = POLLIN});
      fds.push_back({.fd = fd_.get(), .events = POLLIN});
      if (!Poll(fds, {kSilenceLimit, stop_.get()}).ok()) continue;
      for (size_t i = 0; i < silent_.size(); ++i) {
        if (fds[i].revents != 0) Hear(Socket(std::move(silent_[i].fd)));
      }
      std::erase_if(silent_, [](const Silent& one) {
        return !one.fd.valid() || SteadyNow() - one.since > kSilenceLimit;
      });
      if (fds.back().revents != 0) Accept();
    }
  }

  void Accept() {
    Fd fd(accept4(fd_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd.valid()) {
      if (silent_.size() == kMaxSilent) silent_.pop_front();
      silent_.push_back({std::move(fd), SteadyNow()});
    } else if (errno == EMFILE || errno == ENFILE) {
      Log(Level::kWarning, ErrnoError(errno, "cannot accept a link").message());
      Poll({}, {absl::Seconds(1), stop_.get()}).IgnoreError();
    }
  }

  void Hear(Socket socket) {
    const absl::StatusOr<std::string> message = socket.ReceiveMessage({kBrief});
    if (!message.ok()) return;
    absl::StatusOr<std::weak_ptr<const Grant>> grant = Greet(*message, admit_);
    if (grant.ok()) {
      lanes_.Enqueue(std::make_unique<TcpLink>(std::move(socket)), *std::move(grant));
    } else {
      socket.Send(Refusal(grant.status()), {}, {kBrief}).IgnoreError();
    }
  }

  const Fd fd_;
  const uint16_t port_;
  const std::unique_ptr<Event> stop_;
  const Admit admit_;
  Lanes& lanes_;
  std::deque<Silent> silent_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> ListenTcp(const Address& address, Admit admit,
                                                    Lanes& lanes) {
  Address bound = address;
  socklen_t length = bound.length();
  Fd fd(socket(address.get()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!fd.valid() || setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(fd.get(), address.get(), length) != 0 || listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), bound.get(), &length) != 0) {
    const int error = errno;
    return ErrnoError(error, "cannot listen for data links on " + address.Numeric().ToString());
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  return std::make_unique<TcpListener>(std::move(fd), bound.Numeric().port, std::move(stop),
                                       std::move(admit), lanes);
}

}  // namespace ckptd::server
