#include "common/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>
#include <cerrno>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd {
namespace {

using Certificates = std::vector<std::shared_ptr<X509>>;

std::string TakeReason() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "no reason given" : reason;
}

std::shared_ptr<BIO> Reading(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

absl::StatusOr<Certificates> ReadCertificates(const std::string& path, std::string& pem) {
  ASSIGN_OR_RETURN(pem, ReadTextFile(path));
  const std::shared_ptr<BIO> text = Reading(pem);
  Certificates certificates;
  while (X509* one = PEM_read_bio_X509(text.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(one, X509_free);
  }
  ERR_clear_error();
  if (!certificates.empty()) return certificates;
  return Error(Code::kInvalidArgument, Quote(path), " has no certificate in PEM form");
}

absl::Status UseIdentity(SSL_CTX* context, const TlsFiles& paths, TlsFiles& pem) {
  ASSIGN_OR_RETURN(const Certificates chain, ReadCertificates(paths.certificate, pem.certificate));
  bool used = SSL_CTX_use_certificate(context, chain[0].get()) == 1;
  for (size_t at = 1; at < chain.size(); ++at) {
    used = used && SSL_CTX_add1_chain_cert(context, chain[at].get()) == 1;
  }
  if (!used) {
    return Error(Code::kInvalidArgument, "cannot use ", Quote(paths.certificate), ": ",
                 TakeReason());
  }
  ASSIGN_OR_RETURN(pem.key, ReadTextFile(paths.key));
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reading(pem.key).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  used = key != nullptr && SSL_CTX_use_PrivateKey(context, key.get()) == 1 &&
         SSL_CTX_check_private_key(context) == 1;
  ERR_clear_error();
  if (used) return absl::OkStatus();
  return Error(Code::kInvalidArgument, Quote(paths.key),
               key == nullptr ? " has no private key in PEM form, or one with a passphrase"
                              : " is not the key of " + Quote(paths.certificate));
}

template <bool kSending, typename Byte>
int MoveOnSocket(BIO* bio, Byte* bytes, int length) {
  const int fd = *static_cast<const int*>(BIO_get_data(bio));
  ssize_t moved = 0;
  if constexpr (kSending) {
    moved = send(fd, bytes, length, MSG_NOSIGNAL);
  } else {
    moved = recv(fd, bytes, length, 0);
  }
  BIO_clear_retry_flags(bio);
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
    BIO_set_flags(bio, BIO_FLAGS_SHOULD_RETRY | (kSending ? BIO_FLAGS_WRITE : BIO_FLAGS_READ));
  }
  return static_cast<int>(moved);
}

// OpenSSL's own socket would raise SIGPIPE in the program that links the library.
const BIO_METHOD* QuietSocket() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ckpt");
    BIO_meth_set_write(made, MoveOnSocket<true, const char>);
    BIO_meth_set_read(made, MoveOnSocket<false, char>);
    BIO_meth_set_ctrl(made, [](BIO*, int command, int64_t, void*) -> int64_t {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return made;
  }();
  return method;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Tls>> Tls::Create(End end) {
  auto tls = std::make_shared<Tls>();
  SSL_CTX* context = SSL_CTX_new(end == End::kServer ? TLS_server_method() : TLS_client_method());
  if (context == nullptr) return Error(Code::kInternal, "cannot set up TLS: ", TakeReason());
  tls->context_.reset(context, SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384");
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, 64 * kKiB);
  if (end == End::kClient) {  // gRPC insists on it, and the links' listener ignores it.
    SSL_CTX_set_alpn_protos(context, reinterpret_cast<const uint8_t*>("\2h2"), 3);
  }
  return tls;
}

absl::StatusOr<std::shared_ptr<const Tls>> Tls::Unchecked() { return Create(End::kClient); }

absl::StatusOr<std::shared_ptr<const Tls>> Tls::Load(End end, const TlsFiles& paths) {
  if (paths == TlsFiles()) return nullptr;
  if (paths.certificate.empty() != paths.key.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  if (end == End::kServer ? paths.key.empty() : paths.authority.empty()) {
    return Error(Code::kInvalidArgument, "TLS needs ",
                 end == End::kServer ? "the server's own certificate and key"
                                     : "the CA that signed the server's certificate");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Tls> tls, Create(end));
  SSL_CTX* context = tls->context_.get();
  if (!paths.key.empty()) RETURN_IF_ERROR(UseIdentity(context, paths, tls->pem_));
  if (paths.authority.empty()) return tls;
  ASSIGN_OR_RETURN(const Certificates trusted,
                   ReadCertificates(paths.authority, tls->pem_.authority));
  for (const std::shared_ptr<X509>& one : trusted) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), one.get());
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return tls;
}

absl::StatusOr<std::unique_ptr<TlsStream>> TlsStream::Start(const Tls& tls, int fd,
                                                            const std::string& host) {
  auto stream = std::make_unique<TlsStream>();
  stream->fd_ = fd;
  stream->ssl_.reset(SSL_new(tls.context_.get()), SSL_free);
  SSL* ssl = stream->ssl_.get();
  BIO* socket = ssl == nullptr ? nullptr : BIO_new(QuietSocket());
  if (socket == nullptr) return Error(Code::kInternal, "cannot start TLS: ", TakeReason());
  BIO_set_data(socket, &stream->fd_);
  BIO_set_init(socket, 1);
  SSL_set_bio(ssl, socket, socket);
  if (host.empty()) {
    SSL_set_accept_state(ssl);
    return stream;
  }
  SSL_set_connect_state(ssl);
  const auto note = [](SSL* /*ssl*/, void* wanted) {
    *static_cast<bool*>(wanted) = true;
    return 1;
  };
  SSL_set_cert_cb(ssl, note, &stream->certificate_wanted_);
  if (SSL_set1_host(ssl, host.substr(0, host.find('%')).c_str()) == 1) return stream;
  return Error(Code::kInternal, "cannot start TLS with ", Quote(host), ": ", TakeReason());
}

absl::StatusOr<size_t> TlsStream::Move(bool sending, std::span<std::byte> bytes) {
  ERR_clear_error();
  size_t moved = 0;
  const int result = sending ? SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &moved)
                             : SSL_read_ex(ssl_.get(), bytes.data(), bytes.size(), &moved);
  if (result == 1) return moved;
  RETURN_IF_ERROR(WhyNot(result));
  return 0;
}

absl::StatusOr<bool> TlsStream::Handshake() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) RETURN_IF_ERROR(WhyNot(result));
  return result == 1;
}

int16_t TlsStream::awaited() const { return SSL_want_write(ssl_.get()) ? POLLOUT : POLLIN; }

bool TlsStream::buffered() const { return SSL_has_pending(ssl_.get()) == 1; }

absl::Status TlsStream::WhyNot(int result) {
  const int kind = SSL_get_error(ssl_.get(), result);
  if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return absl::OkStatus();
  const int cause = ERR_GET_REASON(ERR_peek_last_error());
  const std::string reason = TakeReason();
  if (kind != SSL_ERROR_SSL) return absl::UnavailableError("the peer closed the connection");
  if (cause == SSL_R_CERTIFICATE_VERIFY_FAILED) {
    return Error(Code::kPermissionDenied, "its certificate is not trusted: ",
                 X509_verify_cert_error_string(SSL_get_verify_result(ssl_.get())));
  }
  if (cause == SSL_R_WRONG_VERSION_NUMBER && SSL_is_init_finished(ssl_.get()) == 0) {
    return absl::PermissionDeniedError("it does not speak TLS");
  }
  return Error(Code::kUnavailable, "TLS: ", reason);
}

}  // namespace ckptd
