// The gRPC server of the control plane.
#ifndef CKPTD_SERVER_CONTROL_SERVICE_H_
#define CKPTD_SERVER_CONTROL_SERVICE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "common/names.h"
#include "server/catalog/catalog.h"
#include "server/control/sessions.h"

namespace ckptd::server {

// Serves until it is destroyed. Close the sessions first, so that no seal is left waiting.
class ControlServer {
 public:
  virtual ~ControlServer() = default;
  virtual uint16_t port() const = 0;
};

absl::StatusOr<std::unique_ptr<ControlServer>> ServeControl(const HostPort& where,
                                                            Sessions& sessions, Catalog& catalog,
                                                            Packs& packs);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_SERVICE_H_
