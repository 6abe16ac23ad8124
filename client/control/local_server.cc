#include "client/control/local_server.h"

#include <unistd.h>
#include <cstdlib>
#include <string>

#include "common/local_user.h"
#include "common/net/socket.h"
#include "common/net/socket_owner.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr char kServerUserVariable[] = "CKPT_SERVER_USER";

absl::string_view NamedServerUser() {
  return absl::NullSafeStringView(std::getenv(kServerUserVariable));
}

bool RanSudo(uid_t user) {
  return geteuid() == 0 && absl::StrCat(user) == absl::NullSafeStringView(std::getenv("SUDO_UID"));
}

absl::Status CheckOwner(const HostPort& server, uid_t owner) {
  if (owner == 0 || owner == geteuid() || RanSudo(owner)) return absl::OkStatus();
  const std::string name = LookUpUser(owner).name;
  if (name == kServiceAccount || name == NamedServerUser() ||
      absl::StrCat(owner) == NamedServerUser())
    return absl::OkStatus();
  return Error(Code::kPermissionDenied, "the server at ", server.ToString(),
               " belongs to another user, ", Quote(name),
               "; to trust it with your checkpoints, set ", kServerUserVariable, "=", owner,
               ", or use a token");
}

// NotFound if none of the addresses has a listener.
absl::Status CheckListeners(const HostPort& server, const std::vector<Address>& addresses) {
  absl::Status status = absl::NotFoundError("");
  for (const Address& address : addresses) {
    const absl::StatusOr<uid_t> owner = OwnerOfListener(address);
    if (absl::IsNotFound(owner.status())) continue;
    RETURN_IF_ERROR(status = owner.ok() ? CheckOwner(server, *owner) : owner.status());
  }
  return status;
}

}  // namespace

absl::StatusOr<std::vector<Address>> LocalServerCheck::LoopbackAddresses() {
  const absl::MutexLock lock(&mutex_);
  if (!loopback_) {
    ASSIGN_OR_RETURN(loopback_, Resolve(server_));
    std::erase_if(*loopback_, [](const Address& one) { return !one.IsLoopback(); });
  }
  return *loopback_;
}

absl::Status LocalServerCheck::Check(absl::Duration limit) {
  if (NamedServerUser() == "*") return absl::OkStatus();
  const std::string unreachable = "cannot reach ckptd at " + server_.ToString();
  const absl::StatusOr<std::vector<Address>> addresses = LoopbackAddresses();
  RETURN_IF_ERROR(Annotate(addresses.status(), unreachable));
  if (addresses->empty()) return absl::OkStatus();
  absl::Status status = CheckListeners(server_, *addresses);
  if (!absl::IsNotFound(status)) return status;

  // Either it is not running, or it has only just started, or the host forwards the port.
  RETURN_IF_ERROR(Annotate(Socket::Connect(server_, {limit}).status(), unreachable));
  status = CheckListeners(server_, *addresses);
  if (!absl::IsNotFound(status)) return status;
  return Error(Code::kPermissionDenied, "cannot tell which user runs the server at ",
               server_.ToString(), "; to trust it with your checkpoints, set ", kServerUserVariable,
               "='*', or use a token");
}

}  // namespace ckptd::client
