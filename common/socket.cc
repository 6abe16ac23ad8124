#include "common/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <span>

#include "common/address.h"

namespace ckptd {
namespace {

absl::Status Broken(int error, absl::string_view what) {
  return absl::UnavailableError(ErrnoError(error, what).message());
}

absl::StatusOr<Socket> ConnectTo(const Address& address, const Patience& patience) {
  Fd fd(socket(address.get()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return ErrnoError(errno, "cannot make a socket");
  int error = connect(fd.get(), address.get(), address.length()) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    RETURN_IF_ERROR(Await(fd.get(), POLLOUT, patience));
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

}  // namespace

absl::StatusOr<Socket> Socket::Connect(const HostPort& where, const Patience& patience) {
  ASSIGN_OR_RETURN(const std::vector<Address> addresses, Resolve(where));
  absl::StatusOr<Socket> connected;
  for (const Address& address : addresses) {
    connected = ConnectTo(address, patience);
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
  if (getpeername(fd_.get(), address, &length) == 0 && Address(address).IsLoopback()) {
    constexpr absl::string_view kReno = "reno";
    setsockopt(fd_.get(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  }
}

absl::Status Socket::Send(const std::string& message, const Payload& payload,
                          const Patience& patience) {
  auto length = static_cast<uint32_t>(message.size());
  std::vector<iovec> parts = {{&length, sizeof(length)},
                              {const_cast<char*>(message.data()), message.size()}};
  return Move(true, WithPayload(std::move(parts), payload), patience);
}

absl::StatusOr<std::string> Socket::ReceiveMessage(const Patience& patience) {
  uint32_t length = 0;
  RETURN_IF_ERROR(Move(false, {{&length, sizeof(length)}}, patience));
  if (length > kMaxLinkMessageBytes) {
    return Error(Code::kInternal, "the peer announced a link message of ", length, " bytes");
  }
  std::string message(length, '\0');
  RETURN_IF_ERROR(Move(false, {{message.data(), length}}, patience));
  return message;
}

absl::Status Socket::ReceivePayload(const Payload& payload, const Patience& patience) {
  return Move(false, WithPayload({}, payload), patience);
}

absl::Status Socket::Move(bool sending, std::vector<iovec> parts, const Patience& patience) {
  std::span<iovec> left(parts);
  for (Advance(left, 0); !left.empty();) {
    msghdr header{.msg_iov = left.data(), .msg_iovlen = std::min<size_t>(left.size(), IOV_MAX)};
    const ssize_t moved =
        sending ? sendmsg(fd_.get(), &header, MSG_NOSIGNAL) : recvmsg(fd_.get(), &header, 0);
    if (moved > 0) {
      Advance(left, moved);
    } else if (moved == 0) {
      return absl::UnavailableError("the peer closed the connection");
    } else if (errno == EAGAIN) {
      RETURN_IF_ERROR(Await(fd_.get(), sending ? POLLOUT : POLLIN, patience));
    } else if (errno == EFAULT) {
      return absl::InvalidArgumentError("the memory of a view is not accessible");
    } else if (errno != EINTR) {
      return Broken(errno, "the connection broke");
    }
  }
  return absl::OkStatus();
}

}  // namespace ckptd
