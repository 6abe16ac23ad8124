// gRPC's side of the server's TLS settings.
#ifndef CKPTD_SERVER_RPC_SERVER_CREDENTIALS_H_
#define CKPTD_SERVER_RPC_SERVER_CREDENTIALS_H_

#include <memory>

#include "common/net/tls.h"

namespace grpc {
class ServerCredentials;
}  // namespace grpc

namespace ckptd::server {

// Each handshake gets the state that `tls` has then. Null is no TLS. They serve one listener.
std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const std::shared_ptr<const Tls>& tls);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_RPC_SERVER_CREDENTIALS_H_
