#include "client/control/credentials.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/net/server_key.h"
#include "common/net/socket.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd::client {
namespace {

constexpr size_t kMaxTokenBytes = 1024;

void DefaultTo(const char* variable, std::string& path) {
  if (path.empty()) path = std::string(absl::NullSafeStringView(std::getenv(variable)));
}

// No error has any of the file's text.
absl::StatusOr<std::string> ReadToken(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok() && HideTokens(path) != path) {
    return absl::InvalidArgumentError("a token was given where the path of its file belongs");
  }
  RETURN_IF_ERROR(text.status());
  std::string token(absl::StripAsciiWhitespace(*text));
  if (!token.empty() && token.size() <= kMaxTokenBytes &&
      std::ranges::all_of(token, absl::ascii_isgraph)) {
    return token;
  }
  return Error(Code::kInvalidArgument, Quote(path),
               " must hold one token, as \"ckptd token\" prints it, and nothing else");
}

std::string ReadTokenAgain(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return "";  // A pipe would block.
  return ReadToken(path).value_or("");
}

// That of the token, and later that of whichever token is put in its file.
Tls::KeySource FingerprintSource(const std::string& token, const std::string& path) {
  std::string first = FingerprintInToken(token);
  if (first.empty()) return nullptr;
  return [first = std::move(first), path]() mutable {
    return first.empty() ? FingerprintInToken(ReadTokenAgain(path)) : std::exchange(first, "");
  };
}

absl::Status TryTls(const HostPort& server, const Tls* ours, const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tls> unchecked, Tls::Unchecked());
  ASSIGN_OR_RETURN(Socket socket, Socket::Connect(server, limits));
  RETURN_IF_ERROR(socket.StartTls(ours == nullptr ? *unchecked : *ours, server.host));
  const absl::Status shaken = socket.Handshake(limits);
  if (ours == nullptr) {
    if (!shaken.ok()) return absl::OkStatus();
    if (socket.tls()->peer_self_signed()) {
      return absl::PermissionDeniedError(
          "the server wants a token; give its file, or set CKPT_TOKEN_FILE");
    }
    return absl::PermissionDeniedError(
        "it speaks only TLS; give the CA that signed its certificate, or set CKPT_TLS_CA");
  }
  RETURN_IF_ERROR(shaken);
  if (!socket.tls()->certificate_wanted()) return absl::OkStatus();
  if (ours->Current()->pem.key.empty()) {
    return absl::PermissionDeniedError(
        "it wants a client certificate; give one and its key, or set CKPT_TLS_CERT and "
        "CKPT_TLS_KEY");
  }
  // The server judges a certificate after the handshake, and then speaks first or hangs up.
  std::byte first{};
  const absl::Status heard = socket.ReceivePayload({{&first, 1}}, limits);
  if (heard.ok() || heard == Silence(limits)) return absl::OkStatus();
  return absl::PermissionDeniedError("it does not trust the client's certificate");
}

}  // namespace

CredentialFiles WithEnvironment(CredentialFiles files) {
  DefaultTo("CKPT_TOKEN_FILE", files.token);
  DefaultTo("CKPT_TLS_CA", files.tls.authority);
  DefaultTo("CKPT_TLS_CERT", files.tls.certificate);
  DefaultTo("CKPT_TLS_KEY", files.tls.key);
  return files;
}

absl::StatusOr<Credentials> Credentials::Load(CredentialFiles files) {
  files = WithEnvironment(std::move(files));
  Credentials credentials{.token_file = files.token};
  if (!files.token.empty()) {
    ASSIGN_OR_RETURN(credentials.token, ReadToken(files.token));
  }
  ASSIGN_OR_RETURN(credentials.tls, Tls::Load(Tls::End::kClient, files.tls,
                                              FingerprintSource(credentials.token, files.token)));
  if (credentials.tls == nullptr) credentials.token.clear();
  return credentials;
}

std::string Credentials::RereadToken() const {
  return tls == nullptr ? "" : ReadTokenAgain(token_file);
}

absl::Status Credentials::Explain(const absl::Status& failure) const {
  if (!absl::IsPermissionDenied(failure) || token_file.empty() || tls != nullptr) return failure;
  return Error(Code::kPermissionDenied, "the token in ", Quote(token_file),
               " was not sent, since it lacks the fingerprint of the server's key; make a new one "
               "with \"ckptd token\", or for a server with --tls-cert, give its CA (",
               failure.message(), ")");
}

absl::Status CheckTls(const HostPort& server, const Tls* tls, absl::Duration limit) {
  const absl::Status tried = TryTls(server, tls, {limit});
  return absl::IsPermissionDenied(tried) ? Annotate(tried, "ckptd at " + server.ToString())
                                         : absl::OkStatus();
}

}  // namespace ckptd::client
