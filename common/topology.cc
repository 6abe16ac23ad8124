#include "common/topology.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace ckptd {
namespace {

// A file's first word, as in "400 Gb/sec (4X NDR)".
template <typename T>
T FirstWord(const std::filesystem::path& file, const T& otherwise) {
  T value{};
  return std::ifstream(file) >> value ? value : otherwise;
}

// Such as "0-3,8".
std::vector<int> ReadList(const std::filesystem::path& file) {
  std::vector<int> numbers;
  const std::string list = FirstWord<std::string>(file, "");
  for (const absl::string_view range : absl::StrSplit(list, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) continue;
    for (; first <= std::min(last, CPU_SETSIZE - 1); ++first) numbers.push_back(first);
  }
  return numbers;
}

PciDevice ReadDevice(const std::filesystem::path& link) {
  PciDevice device{.numa_node = FirstWord(link / "numa_node", -1),
                   .near_cpus = ReadList(link / "local_cpulist")};
  std::error_code absent;
  for (const std::string part : std::filesystem::canonical(link, absent)) {
    if (!device.path.empty() || (part.starts_with("pci") && part.find(':') != std::string::npos)) {
      device.path.push_back(part);
    }
  }
  return device;
}

}  // namespace

bool OnDifferentNodes(const PciDevice& a, const PciDevice& b) {
  return a.numa_node >= 0 && b.numa_node >= 0 && a.numa_node != b.numa_node;
}

Distance DistanceBetween(const PciDevice& a, const PciDevice& b) {
  if (OnDifferentNodes(a, b)) return Distance::kFar;  // A virtual machine may show one PCI tree.
  const auto shared = std::ranges::mismatch(a.path, b.path).in1 - a.path.begin();
  // Two devices below one root port have a switch between them and it.
  if (shared > 0) return shared > 1 ? Distance::kSameSwitch : Distance::kSameRootComplex;
  return a.numa_node >= 0 && a.numa_node == b.numa_node ? Distance::kSameNode : Distance::kFar;
}

std::vector<std::vector<int>> Topology::Nodes() const {
  const std::filesystem::path folder = sysfs_ / "devices/system/node";
  std::vector<std::vector<int>> nodes;
  for (const int node : ReadList(folder / "has_cpu")) {
    nodes.push_back(ReadList(folder / ("node" + std::to_string(node)) / "cpulist"));
  }
  return nodes;
}

PciDevice Topology::Gpu(const std::string& address) const {
  const std::filesystem::path link = sysfs_ / "bus/pci/devices" / absl::AsciiStrToLower(address);
  PciDevice gpu = ReadDevice(link);
  // An idle GPU lowers its current speed.
  gpu.gigabits = FirstWord(link / "max_link_speed", 0.0) * FirstWord(link / "max_link_width", 0);
  return gpu;
}

PciDevice Topology::Nic(const std::string& name, int port) const {
  const std::filesystem::path folder = sysfs_ / "class/infiniband" / name;
  PciDevice nic = ReadDevice(folder / "device");
  nic.gigabits = FirstWord(folder / "ports" / std::to_string(port) / "rate", 0.0);
  return nic;
}

}  // namespace ckptd
