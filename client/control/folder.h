// A folder that was given as a URL, and the ckptd that serves it.
#ifndef CKPTD_CLIENT_CONTROL_FOLDER_H_
#define CKPTD_CLIENT_CONTROL_FOLDER_H_

#include <optional>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/names.h"
#include "common/net/socket.h"
#include "common/wait.h"

namespace ckptd::client {

// Its server stays for as long as this does. Thread-safe.
class Folder {
 public:
  explicit Folder(std::string path) : path_(std::move(path)) {}

  // Starts a server if none is running. Unless `create`, NotFound if the folder holds no store.
  absl::StatusOr<HostPort> Reach(bool create, absl::Duration limit,
                                 const CancelCheck& cancel_check);
  // Whether a save could make a store there.
  absl::Status CheckWritable() const;

 private:
  // False if no server has the socket, or if it is stopping.
  absl::StatusOr<bool> Join(const CancelCheck& cancel_check) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string path_;
  absl::Mutex mutex_;
  std::optional<Socket> connection_ ABSL_GUARDED_BY(mutex_);
  HostPort server_ ABSL_GUARDED_BY(mutex_) = {"127.0.0.1", 0};
  absl::Status last_start_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_FOLDER_H_
