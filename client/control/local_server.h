// Knowing a server on loopback that has no TLS. Any user of the host can listen on its port, before
// the server starts or after it has stopped.
#ifndef CKPTD_CLIENT_CONTROL_LOCAL_SERVER_H_
#define CKPTD_CLIENT_CONTROL_LOCAL_SERVER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/names.h"
#include "common/net/address.h"
#include "common/status.h"

namespace ckptd::client {

// Thread-safe.
class LocalServerCheck {
 public:
  explicit LocalServerCheck(HostPort server) : server_(std::move(server)) {}

  // PermissionDenied if the port is on loopback and belongs to a user whom this one has no reason
  // to trust. Unavailable if nobody listens there.
  absl::Status Check(absl::Duration limit);

 private:
  absl::StatusOr<std::vector<Address>> LoopbackAddresses();

  const HostPort server_;
  absl::Mutex mutex_;
  std::optional<std::vector<Address>> loopback_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_LOCAL_SERVER_H_
