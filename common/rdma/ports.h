// This host's RDMA ports, and a user's choice among them.
#ifndef CKPTD_COMMON_RDMA_PORTS_H_
#define CKPTD_COMMON_RDMA_PORTS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/topology.h"

namespace ckptd {

// The kinds of fabric. A port reaches only ports of its own kind.
inline constexpr char kInfiniBand[] = "InfiniBand";
inline constexpr char kRoce[] = "RoCE";
inline constexpr char kIwarp[] = "iWARP";

class DeviceChoice {
 public:
  // Such as "mlx5_2,mlx5_3:1", where a number after a colon is a port. An empty list chooses all.
  static absl::StatusOr<DeviceChoice> Parse(absl::string_view list);

  bool all() const { return names_.empty(); }
  bool Admits(const std::string& device, int port) const;
  // InvalidArgument, with the host's devices, if it has none of those that are named.
  absl::Status CheckAnyExists() const;
  // Those that are named, and that the host lacks.
  std::vector<std::string> Absent() const;

 private:
  struct Name {
    std::string device;
    int port = 0;  // 0: any.
  };

  std::vector<Name> names_;
};

// A port with one of its addresses.
struct RdmaPort {
  InterfaceAddress interface;
  PciDevice pci;
  std::string device;
  int number = 1;
  std::string fabric = kRoce;
  bool active = true;
  uint32_t mtu = 0;
  ibv_context* context = nullptr;
  std::shared_ptr<const void> keep_open{};  // Keeps `context` valid, even if the device goes.

  std::string name() const { return number == 1 ? device : absl::StrCat(device, ":", number); }
  // Unavailable, with the reason, if it can carry no link now.
  absl::Status CheckUsable() const;
};

// One for each subnet of each chosen port. Never empty: Unavailable says why there is none.
absl::StatusOr<std::vector<RdmaPort>> FindRdmaPorts(const DeviceChoice& choice);

inline constexpr char kArpIgnoreFix[] = "run sysctl -w net.ipv4.conf.all.arp_ignore=2";

// Linux answers ARP for an address on any interface, unless it is told not to. A request for a
// connection may then reach a device on which nobody listens for it. This gives those of `all`
// that share a subnet with another interface's port, and that would answer for it.
std::vector<std::string> InterfacesLackingArpIgnore(
    const std::vector<RdmaPort>& ports,
    const std::vector<InterfaceAddress>& all = InterfaceAddresses(),
    const std::filesystem::path& settings = "/proc/sys/net/ipv4/conf");

}  // namespace ckptd

#endif  // CKPTD_COMMON_RDMA_PORTS_H_
