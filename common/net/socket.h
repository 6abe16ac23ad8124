// A connection that carries link messages: over TCP with the bytes that follow them, and within a
// host with descriptors.
#ifndef CKPTD_COMMON_NET_SOCKET_H_
#define CKPTD_COMMON_NET_SOCKET_H_

#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/fd.h"
#include "common/names.h"
#include "common/net/tls.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd {

// A message is its length, as four bytes, little-endian, and then its bytes. Whatever goes wrong
// with the connection is Unavailable. Not thread-safe.
class Socket {
 public:
  using Payload = std::vector<std::span<std::byte>>;

  static absl::StatusOr<Socket> Connect(const HostPort& where, const WaitLimits& limits);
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

  // From now on all is encrypted, and no descriptors can be sent. `host` is as for TlsStream.
  absl::Status StartTls(const Tls& tls, const std::string& host);
  // The first message would do this by itself.
  absl::Status Handshake(const WaitLimits& limits);
  const TlsStream* tls() const { return tls_.get(); }

  absl::Status Send(const std::string& message, const Payload& payload, const WaitLimits& limits,
                    std::span<const int> fds = {});
  absl::StatusOr<std::string> ReceiveMessage(const WaitLimits& limits);
  // Does not wait. If it gives nothing, repeat it once the socket has `awaited()`.
  absl::StatusOr<std::optional<std::string>> TryReceiveMessage(size_t longest);
  int16_t awaited() const { return tls_ == nullptr ? int16_t{POLLIN} : tls_->awaited(); }
  // Those that came with the last message.
  std::vector<Fd> TakeDescriptors() { return std::exchange(received_, {}); }
  absl::Status ReceivePayload(const Payload& payload, const WaitLimits& limits);

  int fd() const { return fd_.get(); }

 private:
  absl::Status Move(bool sending, std::vector<iovec> parts, const WaitLimits& limits,
                    std::span<const int> fds = {});

  // Returns 0 if the socket is not ready.
  absl::StatusOr<size_t> MoveSome(bool sending, std::span<iovec> parts, std::span<const int> fds);

  Fd fd_;
  std::unique_ptr<TlsStream> tls_;
  std::string arriving_;  // What has come of the next message, with its length.
  std::vector<Fd> received_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_SOCKET_H_
