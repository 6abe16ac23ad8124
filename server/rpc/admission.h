// Who may connect to the control plane, and under which name. A data link needs a ticket, which
// only the control plane gives out.
#ifndef CKPTD_SERVER_RPC_ADMISSION_H_
#define CKPTD_SERVER_RPC_ADMISSION_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/net/address.h"
#include "server/rpc/rpc_server.h"

namespace ckptd::server {

// These let everyone connect.
absl::StatusOr<std::string> NameByAddress(int connection);
absl::StatusOr<std::string> NameByUserOrAddress(int connection);

// Lets in this process's user and root. If the process's group is "ckptd", as the packaged
// service's is, it also lets in that group's members; another group may have every user in it.
// InvalidArgument if the kernel does not tell who connects to `loopback`.
absl::StatusOr<Admission> AdmitOwnUsers(const Address& loopback);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_RPC_ADMISSION_H_
