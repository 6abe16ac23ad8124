// TLS, for tcp links and for gRPC alike.
#ifndef CKPTD_COMMON_NET_TLS_H_
#define CKPTD_COMMON_NET_TLS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/net/file_stamp.h"

struct ssl_ctx_st;
struct ssl_st;

namespace ckptd {

// PEM files, or their contents. Each may be empty.
struct TlsFiles {
  std::string authority;  // Who vouches for the other end.
  std::string certificate;
  std::string key;

  bool operator==(const TlsFiles&) const = default;
};

// What one end uses for a connection.
struct TlsState {
  TlsFiles pem;
  std::string fingerprint;  // If set, the server's key must have it, and no authority is asked.
  std::shared_ptr<ssl_ctx_st> context;
};

// One end's settings, which follow their files. A server with an authority wants a certificate from
// every client. Thread-safe.
class Tls {
 public:
  enum class End { kClient, kServer };
  // For a server with no certificate, it gives a key as in server_key.h. For a client with no
  // authority, it gives that key's fingerprint. With "", the last one stays in use.
  using KeySource = std::function<std::string()>;

  // Null if nothing is given. A file that cannot be used is InvalidArgument.
  static absl::StatusOr<std::shared_ptr<const Tls>> Load(End end, const TlsFiles& paths,
                                                         KeySource source = {});
  // A client that trusts anyone, only to find out whether a server speaks TLS.
  static absl::StatusOr<std::shared_ptr<const Tls>> Unchecked();

  // For a new connection. It reads what has changed; if that is of no use, it logs why, and gives
  // the same state as before.
  std::shared_ptr<const TlsState> Current() const;

 private:
  struct Inputs {
    std::array<FileStamp, 3> stamps{};
    std::string key;  // From the source.

    bool operator==(const Inputs&) const = default;
  };

  Inputs Look() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  End end_ = End::kClient;
  TlsFiles paths_;
  KeySource source_;
  bool follows_ = false;  // Not if a file is a pipe.
  mutable absl::Mutex mutex_;
  mutable Inputs read_ ABSL_GUARDED_BY(mutex_);
  mutable std::optional<Inputs> unusable_ ABSL_GUARDED_BY(mutex_);  // That has been logged.
  mutable std::shared_ptr<const TlsState> state_ ABSL_GUARDED_BY(mutex_);
};

// TLS 1.3 over a non-blocking socket, which it does not own. A peer that is not trusted is
// PermissionDenied, and any other trouble Unavailable. Not thread-safe.
class TlsStream {
 public:
  // A client gives the `host` that the certificate must be for, and a server none.
  static absl::StatusOr<std::unique_ptr<TlsStream>> Start(const Tls& tls, int fd,
                                                          const std::string& host);

  // These return 0, or false, if they must be repeated once the socket has `awaited()`. A read or a
  // write does the handshake by itself.
  absl::StatusOr<size_t> Move(bool sending, std::span<std::byte> bytes);
  absl::StatusOr<bool> Handshake();
  int16_t awaited() const;

  // Whether bytes have arrived that the socket no longer shows.
  bool buffered() const;
  bool certificate_wanted() const { return certificate_wanted_; }
  // Whether the peer shows the certificate of a server that was given none.
  bool peer_self_signed() const;

 private:
  absl::Status WhyNot(int result);

  int fd_ = -1;
  bool certificate_wanted_ = false;
  std::shared_ptr<const TlsState> state_;
  std::shared_ptr<ssl_st> ssl_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_TLS_H_
