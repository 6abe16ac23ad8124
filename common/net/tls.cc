#include "common/net/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>
#include <cerrno>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "common/log.h"
#include "common/net/server_key.h"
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

absl::StatusOr<Certificates> ParseCertificates(const std::string& path, const std::string& pem) {
  const std::shared_ptr<BIO> text = Reading(pem);
  Certificates certificates;
  while (X509* one = PEM_read_bio_X509(text.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(one, X509_free);
  }
  ERR_clear_error();
  if (!certificates.empty()) return certificates;
  return Error(Code::kInvalidArgument, Quote(path), " has no certificate in PEM form");
}

absl::Status UseIdentity(SSL_CTX* context, const TlsFiles& paths, const TlsFiles& pem) {
  ASSIGN_OR_RETURN(const Certificates chain, ParseCertificates(paths.certificate, pem.certificate));
  bool used = SSL_CTX_use_certificate(context, chain[0].get()) == 1;
  for (size_t at = 1; at < chain.size(); ++at) {
    used = used && SSL_CTX_add1_chain_cert(context, chain[at].get()) == 1;
  }
  if (!used) {
    return Error(Code::kInvalidArgument, "cannot use ", Quote(paths.certificate), ": ",
                 TakeReason());
  }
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

absl::StatusOr<std::shared_ptr<TlsState>> NewState(Tls::End end) {
  auto state = std::make_shared<TlsState>();
  SSL_CTX* context =
      SSL_CTX_new(end == Tls::End::kServer ? TLS_server_method() : TLS_client_method());
  if (context == nullptr) return Error(Code::kInternal, "cannot set up TLS: ", TakeReason());
  state->context.reset(context, SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384");
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, 64 * kKiB);
  if (end == Tls::End::kClient) {  // gRPC insists on it, and the links' listener ignores it.
    SSL_CTX_set_alpn_protos(context, reinterpret_cast<const uint8_t*>("\2h2"), 3);
  }
  return state;
}

// It stands in for the check of the chain and the name. The handshake still proves that the server
// has the private key.
int CheckFingerprint(X509_STORE_CTX* store, void* wanted) {
  if (FingerprintOfCertificate(X509_STORE_CTX_get0_cert(store)) ==
      *static_cast<const std::string*>(wanted)) {
    return 1;
  }
  X509_STORE_CTX_set_error(store, X509_V_ERR_CERT_REJECTED);
  return 0;
}

// `key` is from a KeySource, or empty.
absl::StatusOr<std::shared_ptr<const TlsState>> ReadState(Tls::End end, const TlsFiles& paths,
                                                          const std::string& key) {
  ASSIGN_OR_RETURN(std::shared_ptr<TlsState> state, NewState(end));
  SSL_CTX* context = state->context.get();
  TlsFiles& pem = state->pem;
  if (!paths.key.empty()) {
    ASSIGN_OR_RETURN(pem.certificate, ReadTextFile(paths.certificate));
    ASSIGN_OR_RETURN(pem.key, ReadTextFile(paths.key));
    RETURN_IF_ERROR(UseIdentity(context, paths, pem));
  } else if (end == Tls::End::kServer) {
    ASSIGN_OR_RETURN(const SelfSigned own, SelfSign(key));
    pem = {.certificate = own.certificate, .key = own.key};
    RETURN_IF_ERROR(UseIdentity(context, {.certificate = "its own", .key = "private-key"}, pem));
  }
  if (!paths.authority.empty()) {
    ASSIGN_OR_RETURN(pem.authority, ReadTextFile(paths.authority));
    ASSIGN_OR_RETURN(const Certificates trusted, ParseCertificates(paths.authority, pem.authority));
    for (const std::shared_ptr<X509>& one : trusted) {
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), one.get());
    }
  } else if (end == Tls::End::kClient) {
    if (key.empty()) return absl::InternalError("the fingerprint of the server's key is not known");
    state->fingerprint = key;
    SSL_CTX_set_cert_verify_callback(context, CheckFingerprint, &state->fingerprint);
  } else {
    return state;
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return state;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Tls>> Tls::Unchecked() {
  auto tls = std::make_shared<Tls>();
  const absl::MutexLock lock(&tls->mutex_);
  ASSIGN_OR_RETURN(tls->state_, NewState(End::kClient));
  return tls;
}

absl::StatusOr<std::shared_ptr<const Tls>> Tls::Load(End end, const TlsFiles& paths,
                                                     KeySource source) {
  if (paths == TlsFiles() && !source) return nullptr;
  if (paths.certificate.empty() != paths.key.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  const bool needs_source = end == End::kServer ? paths.key.empty() : paths.authority.empty();
  if (needs_source && !source) {
    return Error(Code::kInvalidArgument, "TLS needs ",
                 end == End::kServer ? "the server's own certificate and key"
                                     : "the CA that signed the server's certificate");
  }
  auto tls = std::make_shared<Tls>();
  tls->end_ = end;
  tls->paths_ = paths;
  if (needs_source) tls->source_ = std::move(source);
  tls->follows_ = true;
  for (std::string* path : {&tls->paths_.authority, &tls->paths_.certificate, &tls->paths_.key}) {
    if (path->empty()) continue;
    std::error_code failed;
    *path = std::filesystem::absolute(*path, failed).string();  // The process may move.
    if (StampOf(*path) == FileStamp()) tls->follows_ = false;
  }
  const absl::MutexLock lock(&tls->mutex_);
  tls->read_ = tls->Look();
  ASSIGN_OR_RETURN(tls->state_, ReadState(end, paths, tls->read_.key));
  return tls;
}

Tls::Inputs Tls::Look() const {
  Inputs now{{StampOf(paths_.authority), StampOf(paths_.certificate), StampOf(paths_.key)},
             source_ ? source_() : ""};
  if (now.key.empty()) now.key = read_.key;
  return now;
}

std::shared_ptr<const TlsState> Tls::Current() const {
  const absl::MutexLock lock(&mutex_);
  if (!follows_) return state_;
  const Inputs now = Look();
  if (now == read_) return state_;
  // The cause of a failure may pass with no change to the files, so they are read each time.
  absl::StatusOr<std::shared_ptr<const TlsState>> read = ReadState(end_, paths_, now.key);
  if (read.ok()) {
    state_ = *std::move(read);
    read_ = now;
    if (end_ == End::kServer) Log(Level::kInfo, "new connections get the changed TLS settings");
  } else if (std::exchange(unusable_, now) != now) {
    Log(Level::kError, "the TLS settings stay as they were: ", read.status().message());
  }
  return state_;
}

absl::StatusOr<std::unique_ptr<TlsStream>> TlsStream::Start(const Tls& tls, int fd,
                                                            const std::string& host) {
  auto stream = std::make_unique<TlsStream>();
  stream->fd_ = fd;
  stream->state_ = tls.Current();
  stream->ssl_.reset(SSL_new(stream->state_->context.get()), SSL_free);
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

bool TlsStream::peer_self_signed() const {
  return LooksSelfSigned(SSL_get0_peer_certificate(ssl_.get()));
}

absl::Status TlsStream::WhyNot(int result) {
  const int kind = SSL_get_error(ssl_.get(), result);
  if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return absl::OkStatus();
  const int cause = ERR_GET_REASON(ERR_peek_last_error());
  const std::string reason = TakeReason();
  if (kind != SSL_ERROR_SSL) return absl::UnavailableError("the peer closed the connection");
  if (cause == SSL_R_CERTIFICATE_VERIFY_FAILED && !state_->fingerprint.empty()) {
    return absl::PermissionDeniedError(
        "its key is not the one that the token was made for; get a token of this server, or if it "
        "has --tls-cert, give the CA that signed its certificate, or set CKPT_TLS_CA");
  }
  if (cause == SSL_R_CERTIFICATE_VERIFY_FAILED) {
    return Error(Code::kPermissionDenied, "its certificate is not trusted: ",
                 X509_verify_cert_error_string(SSL_get_verify_result(ssl_.get())));
  }
  if (cause == SSL_R_WRONG_VERSION_NUMBER && SSL_is_init_finished(ssl_.get()) == 0) {
    return Error(Code::kPermissionDenied, "it does not speak TLS",
                 state_->fingerprint.empty()
                     ? ""
                     : ", so the token was not sent; if it has no --tokens, give no token and "
                       "unset CKPT_TOKEN_FILE, and otherwise upgrade it");
  }
  return Error(Code::kUnavailable, "TLS: ", reason);
}

}  // namespace ckptd
