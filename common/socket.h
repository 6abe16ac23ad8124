// A TCP connection that carries link messages and the bytes that follow them.
#ifndef CKPTD_COMMON_SOCKET_H_
#define CKPTD_COMMON_SOCKET_H_

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "common/fd.h"
#include "common/names.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd {

// A message is its length, as four bytes, little-endian, and then its bytes. Whatever goes wrong
// with the connection is Unavailable. Not thread-safe.
class Socket {
 public:
  using Payload = std::vector<std::span<std::byte>>;

  static absl::StatusOr<Socket> Connect(const HostPort& where, const Patience& patience);

  // `fd` must be connected and non-blocking.
  explicit Socket(Fd fd);

  absl::Status Send(const std::string& message, const Payload& payload, const Patience& patience);
  absl::StatusOr<std::string> ReceiveMessage(const Patience& patience);
  absl::Status ReceivePayload(const Payload& payload, const Patience& patience);

  int fd() const { return fd_.get(); }

 private:
  absl::Status Move(bool sending, std::vector<iovec> parts, const Patience& patience);

  Fd fd_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_SOCKET_H_
