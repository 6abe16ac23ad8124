// Which of this host's NICs go to which of the server's. The plan is plain values in and out.
#ifndef CKPTD_CLIENT_TRANSPORT_RAILS_H_
#define CKPTD_CLIENT_TRANSPORT_RAILS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/control.pb.h"
#include "common/net/address.h"
#include "common/topology.h"

namespace ckptd::client {

struct LocalNic {
  InterfaceAddress interface;
  PciDevice device;
  std::string name;
  int port = 0;
};

// This host's RDMA ports that have an address, each with its first.
std::vector<LocalNic> FindLocalNics();

struct Rail {
  v1::Endpoint endpoint;
  std::optional<Address> source;  // None: the kernel's routes choose.
};

struct RailPlan {
  std::vector<Rail> rails;  // The best first.
  size_t striped;           // How many to use at once. The rest are spares.
};

// Takes the NICs nearest the GPU, and as many of those as it takes to keep up with its PCIe link.
// For host memory, `gpu` is empty, and all are as near. `turn` spreads ranks over equally good
// choices.
RailPlan PlanRails(const std::vector<LocalNic>& nics, const std::vector<v1::Endpoint>& endpoints,
                   const PciDevice& gpu, uint64_t turn);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_RAILS_H_
