#include "common/net/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/fd.h"
#include "common/status.h"

namespace ckptd {
namespace {

// As the kernel's tables have an address: in network order, and IPv4 as mapped into IPv6.
struct RawEnd {
  explicit RawEnd(const Address& address) : v4(address.get()->sa_family == AF_INET) {
    if (v4) {
      const auto& in = *reinterpret_cast<const sockaddr_in*>(address.get());
      words = {0, 0, htonl(0xffff), in.sin_addr.s_addr};
      port = in.sin_port;
    } else {
      const auto& in = *reinterpret_cast<const sockaddr_in6*>(address.get());
      std::memcpy(words.data(), &in.sin6_addr, sizeof(words));
      port = in.sin6_port;
    }
  }

  std::span<const uint32_t> Words(bool as_v4) const { return std::span(words).last(as_v4 ? 1 : 4); }

  std::string AsInProc(bool as_v4) const {
    std::string text;
    for (const uint32_t word : Words(as_v4)) absl::StrAppendFormat(&text, "%08X", word);
    return absl::StrFormat("%s:%04X", text, ntohs(port));
  }

  bool v4;
  std::array<uint32_t, 4> words{};
  in_port_t port = 0;
};

Address WithoutMapping(const sockaddr* address) {
  const auto& in = *reinterpret_cast<const sockaddr_in6*>(address);
  if (address->sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&in.sin6_addr))
    return Address(address);
  const sockaddr_in v4{AF_INET, in.sin6_port, {in.sin6_addr.s6_addr32[3]}};
  sockaddr_storage storage{};
  std::memcpy(&storage, &v4, sizeof(v4));
  return Address(reinterpret_cast<const sockaddr*>(&storage));
}

absl::StatusOr<Address> AskForEnd(int socket, decltype(&getsockname) ask) {
  sockaddr_in6 end{};
  socklen_t length = sizeof(end);
  if (ask(socket, reinterpret_cast<sockaddr*>(&end), &length) != 0)
    return absl::UnavailableError(ErrnoError(errno, "cannot get a socket's address").message());
  return WithoutMapping(reinterpret_cast<const sockaddr*>(&end));
}

bool AsksForListener(const Ends& ends) { return RawEnd(ends.remote).port == 0; }

absl::Status NoSuchSocket() { return absl::NotFoundError("the kernel does not list its socket"); }

absl::StatusOr<uid_t> OwnerInTable(const char* path, const Ends& ends, bool as_v4) {
  const std::string local = RawEnd(ends.local).AsInProc(as_v4);
  const std::string remote = RawEnd(ends.remote).AsInProc(as_v4);
  RawEnd wildcard(ends.local);
  wildcard.words = {};
  const std::string any_local = wildcard.AsInProc(as_v4);
  const bool listens = AsksForListener(ends);
  std::ifstream table(path);
  if (!table && errno != ENOENT) return ErrnoError(errno, absl::StrCat("cannot read ", path));
  for (std::string line; std::getline(table, line);) {
    // sl, local, remote, state, queues, timer, retransmits, uid, timeout, inode
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (fields.size() < 10 || fields[9] == "0") continue;
    const bool matches = listens
                             ? fields[3] == "0A" && (fields[1] == local || fields[1] == any_local)
                             : fields[3] == "01" && fields[1] == local && fields[2] == remote;
    if (uid_t owner = 0; matches && absl::SimpleAtoi(fields[7], &owner)) return owner;
  }
  return NoSuchSocket();
}

// In a user namespace, all the users that it does not map look like this one.
bool StandsForUnmappedUsers(uid_t user) {
  uid_t overflow = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
  if (user != overflow) return false;
  std::ifstream map("/proc/self/uid_map");
  if (!map) return errno != ENOENT;
  std::array<uint64_t, 3> first{};
  map >> first[0] >> first[1] >> first[2];
  return first[2] != UINT32_MAX;
}

}  // namespace

absl::StatusOr<Address> LocalEndOf(int socket) { return AskForEnd(socket, getsockname); }

absl::StatusOr<Ends> EndsOf(int connection) {
  ASSIGN_OR_RETURN(const Address local, LocalEndOf(connection));
  ASSIGN_OR_RETURN(const Address remote, AskForEnd(connection, getpeername));
  return Ends{local, remote};
}

absl::StatusOr<uid_t> OwnerBySockDiag(const Ends& ends) {
  const RawEnd local(ends.local);
  const RawEnd remote(ends.remote);
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST};
  request.body.sdiag_family = ends.local.get()->sa_family;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = local.port;
  id.idiag_dport = remote.port;
  std::ranges::copy(local.Words(local.v4), std::begin(id.idiag_src));
  std::ranges::copy(remote.Words(local.v4), std::begin(id.idiag_dst));
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  sockaddr_nl sender{};
  socklen_t length = sizeof(sender);
  const Fd fd(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!fd.valid() || send(fd.get(), &request, sizeof(request), 0) < 0 ||
      recvfrom(fd.get(), &reply, sizeof(reply), MSG_DONTWAIT, reinterpret_cast<sockaddr*>(&sender),
               &length) < 0) {
    return ErrnoError(errno, "cannot ask sock_diag");
  }
  // A socket that its process has closed has no inode, and is shown as root's.
  if (sender.nl_pid != 0 || reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
      reply.body.idiag_state != (AsksForListener(ends) ? TCP_LISTEN : TCP_ESTABLISHED) ||
      reply.body.idiag_inode == 0) {
    return NoSuchSocket();
  }
  return reply.body.idiag_uid;
}

absl::StatusOr<uid_t> OwnerByProc(const Ends& ends) {
  // gRPC's clients reach IPv4 addresses through IPv6 sockets.
  absl::StatusOr<uid_t> owner = OwnerInTable("/proc/net/tcp6", ends, false);
  if (owner.ok() || !RawEnd(ends.local).v4) return owner;
  return OwnerInTable("/proc/net/tcp", ends, true);
}

absl::StatusOr<uid_t> OwnerOfPeer(int connection) {
  ASSIGN_OR_RETURN(const Ends ours, EndsOf(connection));
  const Ends theirs{ours.remote, ours.local};
  absl::StatusOr<uid_t> owner = OwnerBySockDiag(theirs);
  // A reading of the table can skip a line while other sockets come and go.
  for (int tries = 0; tries < 3 && !owner.ok(); ++tries) {
    char first = 0;
    if (recv(connection, &first, 1, MSG_PEEK | MSG_DONTWAIT) == 0)
      return absl::UnavailableError("the peer closed the connection");
    owner = OwnerByProc(theirs);
  }
  // While this connection lasts, no other can have the same ends.
  RETURN_IF_ERROR(EndsOf(connection).status());
  if (owner.ok() && StandsForUnmappedUsers(*owner))
    return absl::NotFoundError("its user is not mapped into the server's user namespace");
  return owner;
}

absl::StatusOr<uid_t> OwnerOfListener(const Address& address) {
  const Address local = WithoutMapping(address.get());
  const sockaddr_storage nobody{.ss_family = local.get()->sa_family};
  const Ends ends{local, Address(reinterpret_cast<const sockaddr*>(&nobody))};
  const absl::StatusOr<uid_t> owner = OwnerBySockDiag(ends);
  return owner.ok() ? owner : OwnerByProc(ends);
}

}  // namespace ckptd
