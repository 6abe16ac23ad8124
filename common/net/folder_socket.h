// Where the clients of a folder meet the ckptd that serves it: a socket in the abstract namespace,
// which is gone when that ckptd is. To each connection it sends one message, with its port. It goes
// on serving for as long as any connection is open.
#ifndef CKPTD_COMMON_NET_FOLDER_SOCKET_H_
#define CKPTD_COMMON_NET_FOLDER_SOCKET_H_

#include <string>

#include "absl/status/statusor.h"

namespace ckptd {

// The same by whichever path the folder is reached, and another for each user. NotFound if there is
// no such folder.
absl::StatusOr<std::string> FolderSocketName(const std::string& folder);
// Anyone can bind or connect to such a name.
bool IsOwnUser(int connection);
// What reading a folder gives before its first save.
absl::Status NoStoreIn(const std::string& folder);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_FOLDER_SOCKET_H_
