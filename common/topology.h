// Where this host's cores, GPUs and NICs are, as sysfs tells it. What it does not tell is left
// empty.
#ifndef CKPTD_COMMON_TOPOLOGY_H_
#define CKPTD_COMMON_TOPOLOGY_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace ckptd {

struct PciDevice {
  std::vector<std::string> path;  // The root complex, the bridges, and the device itself.
  int numa_node = -1;
  std::vector<int> near_cpus;
  double gigabits = 0;  // Of a GPU's PCIe link, or of a NIC's port.
};

enum class Distance { kSameSwitch, kSameRootComplex, kSameNode, kFar };

// Whether they are known to be on different NUMA nodes. Two that are far may only be unknown.
bool OnDifferentNodes(const PciDevice& a, const PciDevice& b);
Distance DistanceBetween(const PciDevice& a, const PciDevice& b);

class Topology {
 public:
  explicit Topology(std::filesystem::path sysfs = "/sys") : sysfs_(std::move(sysfs)) {}

  // The cores of each NUMA node that has any.
  std::vector<std::vector<int>> Nodes() const;
  // By its bus address, such as "0000:1B:00.0".
  PciDevice Gpu(const std::string& address) const;
  // By its name, such as "mlx5_0".
  PciDevice Nic(const std::string& name, int port) const;

 private:
  std::filesystem::path sysfs_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_TOPOLOGY_H_
