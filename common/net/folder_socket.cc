#include "common/net/folder_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
#include <cerrno>

#include "common/status.h"
#include "common/text.h"

namespace ckptd {

absl::StatusOr<std::string> FolderSocketName(const std::string& folder) {
  struct stat facts{};
  if (stat((folder + "/.").c_str(), &facts) == 0)
    return absl::StrCat("ckptd-folder-", geteuid(), "-", facts.st_dev, "-", facts.st_ino);
  const int error = errno;
  if (error == ENOENT) return NoStoreIn(folder);
  absl::Status failed = ErrnoError(error, "cannot use the folder " + Quote(folder));
  if (error == EACCES) return absl::PermissionDeniedError(failed.message());
  const bool mistyped = error == ENOTDIR || error == ENAMETOOLONG || error == ELOOP;
  return mistyped ? absl::InvalidArgumentError(failed.message()) : failed;
}

bool IsOwnUser(int connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

absl::Status NoStoreIn(const std::string& folder) {
  return Error(Code::kNotFound, "nothing has been saved to the folder ", Quote(folder));
}

}  // namespace ckptd
