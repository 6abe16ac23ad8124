// Which of this host's NICs go to which of the server's. A rail is one such pair. These functions
// are plain values in and out.
#ifndef CKPTD_CLIENT_RDMA_RAILS_H_
#define CKPTD_CLIENT_RDMA_RAILS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ckptd/control.pb.h"
#include "common/net/address.h"
#include "common/rdma/ports.h"
#include "common/status.h"
#include "common/topology.h"

namespace ckptd::client {

struct Rail {
  RdmaPort nic;
  v1::Endpoint endpoint;
  Address destination;
  Distance distance = Distance::kFar;  // Of the NIC from the GPU.

  // The ends are on different subnets.
  bool routed() const {
    return !nic.interface.address.SharesSubnet(destination, nic.interface.mask);
  }
  const std::string& FarNic() const;
  // The two devices, such as "mlx5_0 to mlx5_2".
  std::string Nics() const;
  // With the addresses, which makes it unique.
  std::string Name() const;
};

// Unavailable, with the reason, if what the two ends say of themselves rules the rail out.
absl::Status CheckRail(const Rail& rail);

// Every pair of one address family, the best first: those on one subnet before the routed, and then
// by the NIC's distance from the GPU. For host memory, `gpu` is empty, and all are as near. `turn`
// spreads ranks over equally good choices.
std::vector<Rail> RankRails(const std::vector<RdmaPort>& nics,
                            const std::vector<v1::Endpoint>& endpoints, const PciDevice& gpu,
                            uint64_t turn);

// The indices of those to use at once: the best that is `usable`, and as many that are as good as
// it takes to keep up with the GPU's PCIe link.
std::vector<size_t> StripeOver(const std::vector<Rail>& ranked,
                               const std::function<bool(size_t index)>& usable,
                               const PciDevice& gpu);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_RAILS_H_
