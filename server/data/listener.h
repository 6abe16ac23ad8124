// Accepting data links: one listener for each kind.
#ifndef CKPTD_SERVER_DATA_LISTENER_H_
#define CKPTD_SERVER_DATA_LISTENER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/control.pb.h"
#include "common/address.h"
#include "common/link_messages.h"
#include "common/status.h"
#include "server/data/grant.h"
#include "server/data/lanes.h"

namespace ckptd::server {

// Checks each new link's ticket, and queues it for a lane. Runs until it is destroyed.
class Listener {
 public:
  virtual ~Listener() = default;
  // Without tickets.
  virtual std::vector<v1::Endpoint> endpoints() const = 0;
};

absl::StatusOr<std::unique_ptr<Listener>> ListenTcp(const Address& address, Admit admit,
                                                    Lanes& lanes);

// Listens on those of the addresses that belong to an RDMA device. Unavailable if none does.
absl::StatusOr<std::unique_ptr<Listener>> ListenRdma(const std::vector<Address>& addresses,
                                                     Admit admit, Lanes& lanes);

// Parses a link's first message, and looks its ticket up.
inline absl::StatusOr<std::weak_ptr<const Grant>> Greet(const std::string& message,
                                                        const Admit& admit) {
  ASSIGN_OR_RETURN(const v1::Hello hello, ParseLinkMessage<v1::Hello>(message));
  return admit(hello);
}

// Short enough for the private data of an rdma_cm rejection.
inline std::string Refusal(const absl::Status& why) {
  v1::Welcome welcome;
  SetFailure(why, *welcome.mutable_failure(), 132);
  return welcome.SerializeAsString();
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LISTENER_H_
