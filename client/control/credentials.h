// What a client shows a server, and how it knows the server.
#ifndef CKPTD_CLIENT_CONTROL_CREDENTIALS_H_
#define CKPTD_CLIENT_CONTROL_CREDENTIALS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/names.h"
#include "common/net/tls.h"

namespace ckptd::client {

// Paths. Each that is empty is taken from the environment.
struct CredentialFiles {
  std::string token;
  TlsFiles tls;

  bool operator==(const CredentialFiles&) const = default;
};

// With the paths that the environment gives.
CredentialFiles WithEnvironment(CredentialFiles files);

struct Credentials {
  // A file that cannot be used is InvalidArgument. A token is left out if neither a fingerprint in
  // it nor an authority says which server may have it.
  static absl::StatusOr<Credentials> Load(CredentialFiles files);
  // What the token's file has now, or "" if it cannot be read again.
  std::string RereadToken() const;
  // Adds to a refusal that the token was left out, if it was.
  absl::Status Explain(const absl::Status& failure) const;

  std::string token_file;
  std::string token;
  std::shared_ptr<const Tls> tls;  // Null: no TLS.
};

// gRPC reports every trouble with TLS as a closed connection. This makes a handshake of its own,
// and is PermissionDenied if that shows the two ends to disagree. Anything else is OK.
absl::Status CheckTls(const HostPort& server, const Tls* tls, absl::Duration limit);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_CREDENTIALS_H_
