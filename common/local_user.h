// The host's user database.
#ifndef CKPTD_COMMON_LOCAL_USER_H_
#define CKPTD_COMMON_LOCAL_USER_H_

#include <sys/types.h>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace ckptd {

// The user and the group of the packaged service.
inline constexpr char kServiceAccount[] = "ckptd";

struct LocalUser {
  std::string name;            // "uid:N" if the host has no entry for the user.
  std::optional<gid_t> group;  // Unless the host has no entry for the user.
};

LocalUser LookUpUser(uid_t user);
// As a shell has it for ~NAME, or with an empty name for ~.
absl::StatusOr<std::string> HomeOf(const std::string& name);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LOCAL_USER_H_
