#include "common/net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstring>
#include <span>

#include "common/limits.h"
#include "common/net/address.h"

namespace ckptd {
namespace {

absl::Status Broken(int error, absl::string_view what) {
  return absl::UnavailableError(ErrnoError(error, what).message());
}

absl::StatusOr<Socket> ConnectTo(const Address& address, const WaitLimits& limits) {
  Fd fd(socket(address.get()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return ErrnoError(errno, "cannot make a socket");
  int error = connect(fd.get(), address.get(), address.length()) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    RETURN_IF_ERROR(Await(fd.get(), POLLOUT, limits));
    socklen_t length = sizeof(error);
    getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  if (error != 0) return Broken(error, "cannot connect");
  return Socket(std::move(fd));
}

std::vector<iovec> WithPayload(std::vector<iovec> parts, const Socket::Payload& payload) {
  for (const std::span<std::byte> part : payload) parts.push_back({part.data(), part.size()});
  return parts;
}

// Drops `bytes` from the front, and any empty parts after them.
void Advance(std::span<iovec>& parts, size_t bytes) {
  for (; !parts.empty() && bytes >= parts[0].iov_len; parts = parts.subspan(1)) {
    bytes -= parts[0].iov_len;
  }
  if (parts.empty()) return;
  parts[0].iov_base = static_cast<char*>(parts[0].iov_base) + bytes;
  parts[0].iov_len -= bytes;
}

// Makes a socket, and connects or binds it.
absl::StatusOr<Fd> OpenLocal(const std::string& name, decltype(&connect) attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = 1 + name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (fd.valid() && attach(fd.get(), reinterpret_cast<sockaddr*>(&address),
                           offsetof(sockaddr_un, sun_path) + length) == 0) {
    return fd;
  }
  if (errno == ECONNREFUSED) return absl::UnavailableError("ckptd is not on this host");
  return Broken(errno, "cannot open a local socket");
}

// Room for the descriptors of one message.
struct alignas(cmsghdr) Rights {
  std::array<char, CMSG_SPACE(kMaxDirectPieces * sizeof(int))> bytes;

  void Attach(std::span<const int> fds, msghdr& header) {
    header.msg_control = bytes.data();
    header.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* first = CMSG_FIRSTHDR(&header);
    *first = {CMSG_LEN(fds.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(first), fds.data(), fds.size_bytes());
  }

  static void Take(const msghdr& header, std::vector<Fd>& fds) {
    const cmsghdr* first = CMSG_FIRSTHDR(&header);
    if (first == nullptr || first->cmsg_level != SOL_SOCKET || first->cmsg_type != SCM_RIGHTS)
      return;
    fds.clear();
    for (size_t at = 0; CMSG_LEN(at) < first->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(first) + at, sizeof(fd));
      fds.emplace_back(fd);
    }
  }
};

}  // namespace

absl::StatusOr<Socket> Socket::ConnectLocal(const std::string& name) {
  ASSIGN_OR_RETURN(Fd fd, OpenLocal(name, connect));
  return Socket(std::move(fd));
}

absl::StatusOr<Fd> Socket::ListenLocal(const std::string& name) {
  ASSIGN_OR_RETURN(Fd fd, OpenLocal(name, bind));
  if (listen(fd.get(), SOMAXCONN) != 0) return Broken(errno, "cannot listen on a local socket");
  return fd;
}

absl::StatusOr<Socket> Socket::Connect(const HostPort& where, const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const std::vector<Address> addresses, Resolve(where));
  absl::StatusOr<Socket> connected;
  for (const Address& address : addresses) {
    connected = ConnectTo(address, limits);
    if (connected.ok() || absl::IsCancelled(connected.status())) break;
  }
  return connected;
}

Socket::Socket(Fd fd) : fd_(std::move(fd)) {
  const int on = 1;
  setsockopt(fd_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // Loopback has no congestion, and BBR's pacing would leave cores idle. Reno is always there.
  sockaddr_storage peer{};
  socklen_t length = sizeof(peer);
  auto* address = reinterpret_cast<sockaddr*>(&peer);
  if (getpeername(fd_.get(), address, &length) == 0 && peer.ss_family != AF_UNIX &&
      Address(address).IsLoopback()) {
    constexpr absl::string_view kReno = "reno";
    setsockopt(fd_.get(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  }
}

Socket::~Socket() {
  if (fd_.valid()) shutdown(fd_.get(), SHUT_RDWR);
}

absl::Status Socket::Send(const std::string& message, const Payload& payload,
                          const WaitLimits& limits, std::span<const int> fds) {
  if (fds.size() > kMaxDirectPieces) return absl::InternalError("too many descriptors");
  auto length = static_cast<uint32_t>(message.size());
  std::vector<iovec> parts = {{&length, sizeof(length)},
                              {const_cast<char*>(message.data()), message.size()}};
  return Move(true, WithPayload(std::move(parts), payload), limits, fds);
}

absl::Status Socket::StartTls(const Tls& tls, const std::string& host) {
  ASSIGN_OR_RETURN(tls_, TlsStream::Start(tls, fd_.get(), host));
  return absl::OkStatus();
}

absl::Status Socket::Handshake(const WaitLimits& limits) {
  while (true) {
    ASSIGN_OR_RETURN(const bool done, tls_->Handshake());
    if (done) return absl::OkStatus();
    RETURN_IF_ERROR(Await(fd_.get(), awaited(), limits));
  }
}

absl::StatusOr<std::optional<std::string>> Socket::TryReceiveMessage(size_t longest) {
  if (arriving_.empty()) received_.clear();
  while (true) {
    uint32_t length = 0;
    const size_t have = arriving_.size();
    if (have >= sizeof(length)) std::memcpy(&length, arriving_.data(), sizeof(length));
    if (length > longest) {
      return Error(Code::kInternal, "the peer announced a link message of ", length, " bytes");
    }
    if (have == sizeof(length) + length)
      return std::exchange(arriving_, {}).erase(0, sizeof(length));
    arriving_.resize(sizeof(length) + length);
    iovec rest{&arriving_[have], arriving_.size() - have};
    const absl::StatusOr<size_t> moved = MoveSome(false, {&rest, 1}, {});
    arriving_.resize(have + moved.value_or(0));
    RETURN_IF_ERROR(moved.status());
    if (*moved == 0) return std::nullopt;
  }
}

absl::StatusOr<std::string> Socket::ReceiveMessage(const WaitLimits& limits) {
  while (true) {
    ASSIGN_OR_RETURN(std::optional<std::string> message, TryReceiveMessage(kMaxLinkMessageBytes));
    if (message) return *std::move(message);
    RETURN_IF_ERROR(Await(fd_.get(), awaited(), limits));
  }
}

absl::Status Socket::ReceivePayload(const Payload& payload, const WaitLimits& limits) {
  return Move(false, WithPayload({}, payload), limits);
}

absl::Status Socket::Move(bool sending, std::vector<iovec> parts, const WaitLimits& limits,
                          std::span<const int> fds) {
  std::span<iovec> left(parts);
  for (Advance(left, 0); !left.empty();) {
    ASSIGN_OR_RETURN(const size_t moved, MoveSome(sending, left, fds));
    Advance(left, moved);
    if (moved > 0) {
      fds = {};
    } else {
      RETURN_IF_ERROR(Await(fd_.get(), sending && !tls_ ? int16_t{POLLOUT} : awaited(), limits));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> Socket::MoveSome(bool sending, std::span<iovec> parts,
                                        std::span<const int> fds) {
  if (tls_ != nullptr) {
    return tls_->Move(sending, {static_cast<std::byte*>(parts[0].iov_base), parts[0].iov_len});
  }
  Rights rights{};
  msghdr header{.msg_iov = parts.data(), .msg_iovlen = std::min<size_t>(parts.size(), IOV_MAX)};
  if (!sending) {
    header.msg_control = rights.bytes.data();
    header.msg_controllen = rights.bytes.size();
  } else if (!fds.empty()) {
    rights.Attach(fds, header);
  }
  const ssize_t moved = sending ? sendmsg(fd_.get(), &header, MSG_NOSIGNAL)
                                : recvmsg(fd_.get(), &header, MSG_CMSG_CLOEXEC);
  if (moved > 0 && !sending) Rights::Take(header, received_);
  if (moved > 0) return moved;
  if (moved == 0) return absl::UnavailableError("the peer closed the connection");
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (errno == EFAULT) return absl::InvalidArgumentError("the memory of a view is not accessible");
  return Broken(errno, "the connection broke");
}

}  // namespace ckptd
