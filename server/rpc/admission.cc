#include "server/rpc/admission.h"

#include <grp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <vector>

#include "common/limits.h"
#include "common/local_user.h"
#include "common/net/acceptor.h"
#include "common/net/socket.h"
#include "common/net/socket_owner.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// What the lookups of a socket, a user and a group may need.
constexpr int kLookupDescriptors = 4;

std::optional<gid_t> ServiceGroup() {
  group entry{};
  group* found = nullptr;
  std::vector<char> buffer(kMiB);
  getgrgid_r(getegid(), &entry, buffer.data(), buffer.size(), &found);
  if (found == nullptr || entry.gr_name != absl::string_view(kServiceAccount)) return std::nullopt;
  return entry.gr_gid;
}

bool IsInGroup(const LocalUser& user, gid_t wanted) {
  if (!user.group) return false;
  int count = 0;
  getgrouplist(user.name.c_str(), *user.group, nullptr, &count);
  std::vector<gid_t> groups(count);
  if (getgrouplist(user.name.c_str(), *user.group, groups.data(), &count) < 0) return false;
  groups.resize(count);
  return std::ranges::count(groups, wanted) > 0;
}

absl::StatusOr<std::string> AdmitOwnUser(std::optional<gid_t> group, int connection) {
  const absl::StatusOr<uid_t> owner = OwnerOfPeer(connection);
  const LocalUser user = owner.ok() ? LookUpUser(*owner) : LocalUser();
  if (owner.ok() && (*owner == 0 || *owner == geteuid() || (group && IsInGroup(user, *group))))
    return user.name;
  // A lookup that failed for a passing reason must not read as a refusal.
  if (absl::IsUnavailable(owner.status())) return owner.status();
  RETURN_IF_ERROR(CheckFreeDescriptors(connection, kLookupDescriptors));
  return Error(Code::kPermissionDenied, "the server lets in only ",
               geteuid() == 0 ? "" : "the user " + Quote(LookUpUser(geteuid()).name) + " and ",
               group ? "the group ckptd and " : "", "root, ",
               owner.ok() ? "not " + Quote(user.name)
                          : absl::StrCat("and cannot tell who calls: ", owner.status().message()),
               "; ask whoever runs it to ",
               group ? "add you to the group (adduser NAME ckptd), or to " : "",
               "start it with --tokens and give you one, or with --insecure to let in everyone");
}

// By a connection to itself.
absl::Status CheckOwnersAreKnown(const Address& loopback) {
  ASSIGN_OR_RETURN(const Address any_port, ResolveToListen({loopback.Numeric().host, 0}));
  const Fd listener(socket(any_port.get()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.valid() || bind(listener.get(), any_port.get(), any_port.length()) != 0 ||
      listen(listener.get(), 1) != 0) {
    return ErrnoError(errno, "cannot listen on loopback");
  }
  ASSIGN_OR_RETURN(const Address bound, LocalEndOf(listener.get()));
  ASSIGN_OR_RETURN(const Socket own, Socket::Connect(bound.Numeric(), {absl::Seconds(10)}));
  const absl::StatusOr<uid_t> owner = [&]() -> absl::StatusOr<uid_t> {
    const Fd accepted(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    return accepted.valid() ? OwnerOfPeer(accepted.get()) : ErrnoError(errno, "accept");
  }();
  RETURN_IF_ERROR(CheckFreeDescriptors(listener.get(), kLookupDescriptors));
  if (owner.ok() && *owner == geteuid()) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "cannot tell which local user makes a connection: ",
               owner.ok() ? "the kernel names the wrong one" : owner.status().message(),
               "; give --tokens, or pass --insecure to let in every user of this host");
}

}  // namespace

absl::StatusOr<std::string> NameByAddress(int connection) {
  ASSIGN_OR_RETURN(const Ends ends, EndsOf(connection));
  return ends.remote.Numeric().host;
}

absl::StatusOr<std::string> NameByUserOrAddress(int connection) {
  ASSIGN_OR_RETURN(const Ends ends, EndsOf(connection));
  if (ends.remote.IsLoopback()) {
    const absl::StatusOr<uid_t> owner = OwnerOfPeer(connection);
    if (owner.ok()) return LookUpUser(*owner).name;
  }
  return ends.remote.Numeric().host;
}

absl::StatusOr<Admission> AdmitOwnUsers(const Address& loopback) {
  RETURN_IF_ERROR(CheckOwnersAreKnown(loopback));
  return Admission(std::bind_front(AdmitOwnUser, ServiceGroup()));
}

}  // namespace ckptd::server
