#include "common/local_user.h"

#include <pwd.h>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"

namespace ckptd {

LocalUser LookUpUser(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(16 * kKiB);
  getpwuid_r(user, &entry, buffer.data(), buffer.size(), &found);
  if (found == nullptr) return {absl::StrCat("uid:", user)};
  return {entry.pw_name, entry.pw_gid};
}

}  // namespace ckptd
