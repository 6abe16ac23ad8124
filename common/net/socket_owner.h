// Finding the user at the other end of a TCP connection within this host, or behind a port.
//
// The kernel knows who made each socket. It is asked by sock_diag, and where a kernel or a sandbox
// lacks that, by /proc/net/tcp. Neither needs anything of the client.
#ifndef CKPTD_COMMON_NET_SOCKET_OWNER_H_
#define CKPTD_COMMON_NET_SOCKET_OWNER_H_

#include <sys/types.h>

#include "absl/status/statusor.h"
#include "common/net/address.h"

namespace ckptd {

// Of a socket. An IPv4 address is given as such, even if the socket is IPv6.
struct Ends {
  Address local;
  Address remote;
};

absl::StatusOr<Address> LocalEndOf(int socket);
absl::StatusOr<Ends> EndsOf(int connection);

// Each gives the owner of the open socket that has these ends. NotFound if there is none. A remote
// port of 0 asks for the socket that listens at the local end.
absl::StatusOr<uid_t> OwnerBySockDiag(const Ends& ends);
absl::StatusOr<uid_t> OwnerByProc(const Ends& ends);

// Unavailable if the connection has ended.
absl::StatusOr<uid_t> OwnerOfPeer(int connection);
// Of the socket that would get a connection to this address of the host. NotFound if there is none.
absl::StatusOr<uid_t> OwnerOfListener(const Address& address);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_SOCKET_OWNER_H_
