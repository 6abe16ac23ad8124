#include "client/control/folder.h"

#include <fcntl.h>
#include <unistd.h>
#include <cerrno>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "client/control/server_program.h"
#include "common/backoff.h"
#include "common/clock.h"
#include "common/net/folder_socket.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<bool> Folder::Join(const CancelCheck& cancel_check) {
  const absl::StatusOr<std::string> name = FolderSocketName(path_);
  if (absl::IsNotFound(name.status())) return false;
  RETURN_IF_ERROR(name.status());
  absl::StatusOr<Socket> socket = Socket::ConnectLocal(*name);
  if (!socket.ok()) return false;
  if (!IsOwnUser(socket->fd())) {
    return Error(Code::kPermissionDenied, "another user's process has taken the socket @", *name,
                 ", which the server of ", Quote(path_), " needs");
  }
  while (!Await(socket->fd(), POLLIN, {kCheckInterval}).ok()) RETURN_IF_ERROR(cancel_check());
  uint32_t port = 0;
  if (!absl::SimpleAtoi(socket->ReceiveMessage({absl::Seconds(1)}).value_or(""), &port))
    return false;
  server_.port = static_cast<uint16_t>(port);
  connection_ = *std::move(socket);
  return true;
}

absl::StatusOr<HostPort> Folder::Reach(bool create, absl::Duration limit,
                                       const CancelCheck& cancel_check) {
  const absl::Time deadline = SteadyNow() + limit;
  const CancelCheck in_time = [&] {
    if (cancel_check) RETURN_IF_ERROR(cancel_check());
    if (SteadyNow() < deadline) return absl::OkStatus();
    return Error(Code::kUnavailable, "the ckptd for ", Quote(path_), " has not started after ",
                 absl::FormatDuration(limit));
  };
  const absl::MutexLock lock(&mutex_);
  // The server says nothing more, until it hangs up.
  if (connection_ && !Await(connection_->fd(), POLLIN, {absl::ZeroDuration()}).ok()) return server_;
  connection_.reset();
  // A follower asks many times a second.
  if (!create && absl::IsNotFound(last_start_) &&
      access(absl::StrCat(path_, "/", kIdentityFile).c_str(), F_OK) != 0)
    return last_start_;
  Backoff backoff({absl::Milliseconds(1), kCheckInterval});
  for (bool started = false;; started = !started) {
    ASSIGN_OR_RETURN(const bool joined, Join(in_time));
    if (joined) return server_;
    last_start_ = started ? backoff.Pause(in_time) : StartServerFor(path_, create, in_time);
    RETURN_IF_ERROR(last_start_);
  }
}

absl::Status Folder::CheckWritable() const {
  std::filesystem::path there = path_;
  while (faccessat(AT_FDCWD, there.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    if (errno != ENOENT || !there.has_relative_path()) {
      return absl::PermissionDeniedError(
          ErrnoError(errno, "cannot save to the folder " + Quote(path_)).message());
    }
    there = there.parent_path();
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
