#include "server/rpc/server_credentials.h"

#include <string>
#include <utility>

#include "grpc/grpc.h"
#include "grpc/grpc_security.h"
#include "grpcpp/security/server_credentials.h"

namespace ckptd::server {
namespace {

// Only gRPC's C API can ask for the certificate at each handshake. The watcher of the C++ API reads
// the files itself, and would take a new certificate with the old key.
class FollowingCredentials final : public grpc::ServerCredentials {
 public:
  explicit FollowingCredentials(std::shared_ptr<const Tls> tls) : tls_(std::move(tls)) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto request = tls_->Current()->pem.authority.empty()
                             ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(request, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  // It runs on the thread that hands gRPC a connection.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* context, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<FollowingCredentials*>(context);
    const std::shared_ptr<const TlsState> now = self.tls_->Current();
    if (std::exchange(self.given_, now) == now) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const TlsFiles& pem = now->pem;
    const grpc_ssl_pem_key_cert_pair own{pem.key.c_str(), pem.certificate.c_str()};
    // gRPC wants an authority even if it asks clients for no certificate.
    const std::string& authority = pem.authority.empty() ? pem.certificate : pem.authority;
    *config = grpc_ssl_server_certificate_config_create(authority.c_str(), &own, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<const Tls> tls_;
  std::shared_ptr<const TlsState> given_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const std::shared_ptr<const Tls>& tls) {
  if (tls == nullptr) return grpc::InsecureServerCredentials();
  return std::make_shared<FollowingCredentials>(tls);
}

}  // namespace ckptd::server
