#include "common/local_user.h"

#include <pwd.h>
#include <unistd.h>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd {

LocalUser LookUpUser(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(16 * kKiB);
  getpwuid_r(user, &entry, buffer.data(), buffer.size(), &found);
  if (found == nullptr) return {absl::StrCat("uid:", user)};
  return {entry.pw_name, entry.pw_gid};
}

absl::StatusOr<std::string> HomeOf(const std::string& name) {
  if (const char* home = std::getenv("HOME"); name.empty() && home != nullptr && *home != '\0')
    return home;
  const std::string user = name.empty() ? LookUpUser(geteuid()).name : name;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(64 * kKiB);
  getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  if (found != nullptr) return entry.pw_dir;
  return Error(Code::kInvalidArgument, "this host has no home directory for ", Quote(user));
}

}  // namespace ckptd
