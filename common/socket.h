// A connection that carries link messages: over TCP with the bytes that follow them, and within a
// host with descriptors.
#ifndef CKPTD_COMMON_SOCKET_H_
#define CKPTD_COMMON_SOCKET_H_

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <string>
#include <utility>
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
  // To a name in the abstract namespace.
  static absl::StatusOr<Socket> ConnectLocal(const std::string& name);
  // Returns a non-blocking listener.
  static absl::StatusOr<Fd> ListenLocal(const std::string& name);

  // `fd` must be connected and non-blocking.
  explicit Socket(Fd fd);
  Socket(Socket&&) = default;
  Socket& operator=(Socket&&) = default;
  // Ends the connection, even if a forked child has the descriptor too.
  ~Socket();

  absl::Status Send(const std::string& message, const Payload& payload, const Patience& patience,
                    std::span<const int> fds = {});
  absl::StatusOr<std::string> ReceiveMessage(const Patience& patience);
  // Those that came with the last message.
  std::vector<Fd> TakeDescriptors() { return std::exchange(received_, {}); }
  absl::Status ReceivePayload(const Payload& payload, const Patience& patience);

  int fd() const { return fd_.get(); }

 private:
  absl::Status Move(bool sending, std::vector<iovec> parts, const Patience& patience,
                    std::span<const int> fds = {});

  Fd fd_;
  std::vector<Fd> received_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_SOCKET_H_
