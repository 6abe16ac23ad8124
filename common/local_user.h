// The host's user database.
#ifndef CKPTD_COMMON_LOCAL_USER_H_
#define CKPTD_COMMON_LOCAL_USER_H_

#include <sys/types.h>
#include <optional>
#include <string>

namespace ckptd {

// The user and the group of the packaged service.
inline constexpr char kServiceAccount[] = "ckptd";

struct LocalUser {
  std::string name;            // "uid:N" if the host has no entry for the user.
  std::optional<gid_t> group;  // Unless the host has no entry for the user.
};

LocalUser LookUpUser(uid_t user);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LOCAL_USER_H_
