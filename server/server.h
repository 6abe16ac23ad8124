// A whole ckptd: the store, the catalog, the data plane and the control plane, put together.
#ifndef CKPTD_SERVER_SERVER_H_
#define CKPTD_SERVER_SERVER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/names.h"
#include "server/store/disk.h"

namespace ckptd::server {

uint64_t QuarterOfMemory();

struct ServerOptions {
  std::vector<std::string> data_directories;
  HostPort listen = {.host = "127.0.0.1"};
  uint16_t data_port = 0;  // Of tcp links. 0 picks one.
  bool insecure = false;
  bool local_links = true;  // shm and gds.
  size_t lanes = 16;
  uint64_t cache_bytes = QuarterOfMemory();
  absl::Duration reference_age = absl::Hours(24);
  absl::Duration lease = absl::Seconds(20);
  absl::Duration turn = absl::Seconds(2);
  Clock clock = SteadyNow;  // For leases, and the deadlines of saves.
};

// Serves until it is destroyed. That fails the open saves, and finishes those that are committing.
class Server {
 public:
  // `disk` must outlive the server. PermissionDenied if the address needs `insecure`.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Disk& disk, const ServerOptions& options);

  virtual ~Server() = default;
  virtual HostPort address() const = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_SERVER_H_
