// TLS, for tcp links and for gRPC alike.
#ifndef CKPTD_COMMON_TLS_H_
#define CKPTD_COMMON_TLS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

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

// One end's settings. A server with an authority wants a certificate from every client.
class Tls {
 public:
  enum class End { kClient, kServer };

  // Null if no file is given. A file that cannot be used is InvalidArgument.
  static absl::StatusOr<std::shared_ptr<const Tls>> Load(End end, const TlsFiles& paths);
  // A client that trusts anyone, only to find out whether a server speaks TLS.
  static absl::StatusOr<std::shared_ptr<const Tls>> Unchecked();

  const TlsFiles& pem() const { return pem_; }

 private:
  friend class TlsStream;

  static absl::StatusOr<std::shared_ptr<Tls>> Create(End end);

  std::shared_ptr<ssl_ctx_st> context_;
  TlsFiles pem_;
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

 private:
  absl::Status WhyNot(int result);

  int fd_ = -1;
  bool certificate_wanted_ = false;
  std::shared_ptr<ssl_st> ssl_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_TLS_H_
