// Accepting data links: one listener for each kind.
#ifndef CKPTD_SERVER_DATA_LISTENER_H_
#define CKPTD_SERVER_DATA_LISTENER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/control.pb.h"
#include "common/fd.h"
#include "common/net/address.h"
#include "common/net/link_messages.h"
#include "common/net/tls.h"
#include "common/rdma/ports.h"
#include "common/status.h"
#include "server/data/grant.h"
#include "server/data/lanes.h"

namespace ckptd::server {

// Checks each new link's ticket, and queues it for a lane. Runs until it is destroyed.
class Listener {
 public:
  virtual ~Listener() = default;
  // Without tickets. They may change.
  virtual std::vector<v1::Endpoint> endpoints() const = 0;
  // Adds what `ckpt doctor` should know.
  virtual void Describe(v1::InspectReply& /*reply*/) const {}
};

// Returns a non-blocking socket that listens.
absl::StatusOr<Fd> BindTcp(const Address& address);

// `fd` is from BindTcp. `tls` may be null.
absl::StatusOr<std::unique_ptr<Listener>> ListenTcp(Fd fd, std::shared_ptr<const Tls> tls,
                                                    Admit admit, Lanes& lanes);

// For shm and gds links, on a socket in the abstract namespace.
absl::StatusOr<std::unique_ptr<Listener>> ListenLocal(Admit admit, Lanes& lanes);

struct RdmaSettings {
  DeviceChoice devices;
  std::optional<uint8_t> tos;  // Unset: each client's own default.
};

// Listens on the addresses of the chosen devices, also of those that come later, or come back after
// a reset. It offers the ports that are up.
absl::StatusOr<std::unique_ptr<Listener>> ListenRdma(RdmaSettings settings, Admit admit,
                                                     Lanes& lanes);

// Short enough for the private data of an rdma_cm rejection.
inline std::string Refusal(const absl::Status& why) {
  v1::Welcome welcome;
  SetFailure(why, *welcome.mutable_failure(), 132);
  return welcome.SerializeAsString();
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LISTENER_H_
