// The server's end of a link over RDMA: the client writes and reads the slots itself, and the
// server only answers.
#ifndef CKPTD_SERVER_DATA_RDMA_LINK_H_
#define CKPTD_SERVER_DATA_RDMA_LINK_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/rdma/ports.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "server/data/link.h"

namespace ckptd::server {

// Each lane's slots, registered once with one device. A key works from every queue pair of its
// protection domain, so no two lanes share a domain. Thread-safe.
class LaneRegions {
 public:
  struct Region {
    ProtectionDomain domain;
    MemoryRegion memory;
  };

  // Any of the device's ports.
  explicit LaneRegions(RdmaPort port) : port_(std::move(port)) {}

  const RdmaPort& port() const { return port_; }
  absl::StatusOr<const Region*> Get(std::span<std::byte> slots);

 private:
  const RdmaPort port_;
  absl::Mutex mutex_;
  std::map<std::byte*, Region> regions_ ABSL_GUARDED_BY(mutex_);
};

// For a request that has been admitted, and whose id has a channel of its own.
std::unique_ptr<Link> NewRdmaLink(std::shared_ptr<LaneRegions> regions, EventChannel channel,
                                  CmId id, uint8_t reads_in, bool lingers);

void RejectRdmaLink(rdma_cm_id* id, const absl::Status& why);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_RDMA_LINK_H_
