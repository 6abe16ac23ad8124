// A whole ckptd: the store, the catalog, the data plane and the control plane, put together.
#ifndef CKPTD_SERVER_SERVER_H_
#define CKPTD_SERVER_SERVER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/names.h"
#include "common/net/tls.h"
#include "server/cluster/node/options.h"
#include "server/data/listener.h"
#include "server/data/scrubber.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Of what the host and the cgroup allow.
uint64_t QuarterOfMemory();
// 16, or as many as fit that.
size_t DefaultLanes();

struct ServerOptions {
  std::vector<std::string> data_directories;
  std::optional<std::string> state_directory;  // Remembers where they were.
  bool new_store = false;                      // Whatever that says.
  HostPort listen = {.host = "127.0.0.1"};
  uint16_t data_port = 0;  // Of tcp links. 0 picks one.
  std::optional<HostPort> metrics;
  bool insecure = false;
  std::string token_file;
  TlsFiles tls;
  std::map<std::string, uint64_t> quotas;  // By prefix.
  bool local_links = true;                 // shm and gds.
  RdmaSettings rdma;
  size_t lanes = DefaultLanes();
  uint64_t cache_bytes = QuarterOfMemory();
  uint64_t metadata_bytes = QuarterOfMemory();
  Scrubber::Options scrub;
  ClusterOptions cluster;
  std::string archive;  // A remote of rclone's, or a path.
  absl::Duration archive_poll = absl::Seconds(5);
  absl::Duration reference_age = absl::Hours(24);
  absl::Duration lease = absl::Seconds(20);
  // A client has started it. Its directory may have the job's other files too, and it may not run
  // for long enough for retention to wait for readers.
  bool for_folder = false;
  absl::Duration turn = absl::Seconds(2);
  Clock clock = SteadyNow;  // For leases, and the deadlines of saves.
};

// Serves until it is destroyed. That fails the open saves, and finishes those that are committing.
class Server {
 public:
  // `disk` must outlive the server. InvalidArgument if the options are at fault.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Disk& disk, const ServerOptions& options);

  virtual ~Server() = default;
  virtual HostPort address() const = 0;
  // From now on it takes no new work. Returns whether what it had is done.
  virtual bool Drain() = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_SERVER_H_
