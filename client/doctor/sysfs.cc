#include <fstream>
#include <iterator>
#include <set>
#include <system_error>

#include "absl/strings/numbers.h"
#include "client/doctor/host.h"

namespace ckptd::doctor {
namespace {

namespace fs = std::filesystem;

std::string FirstLine(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

std::set<fs::path> Children(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), fs::directory_iterator()};
}

void ReadGids(const fs::path& port, Nic& nic) {
  for (const fs::path& gid : Children(port / "gids")) {
    const std::string value = FirstLine(gid);
    if (value.find_first_not_of("0:") == std::string::npos) continue;
    if (nic.interface.empty()) nic.interface = FirstLine(port / "gid_attrs/ndevs" / gid.filename());
    nic.roce_v2 =
        nic.roce_v2 || (!value.starts_with("fe80") &&
                        FirstLine(port / "gid_attrs/types" / gid.filename()) == "RoCE v2");
  }
}

const char* UnsupportedKind(const fs::path& device) {
  if (FirstLine(device / "node_type").ends_with(": RNIC")) return "iWARP";
  std::error_code absent;
  return fs::read_symlink(device / "device/driver", absent).filename() == "efa" ? "EFA" : nullptr;
}

// Only root may read the extended capabilities.
std::optional<bool> RedirectsPeers(const fs::path& config) {
  constexpr uint32_t kFirstExtended = 0x100;
  constexpr uint32_t kAcs = 0xd;
  constexpr uint32_t kRedirectRequestsOrCompletions = 0b1100;
  std::ifstream stream(config, std::ios::binary);
  const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(stream), {});
  if (bytes.size() < kFirstExtended) return std::nullopt;
  const auto word = [&](uint32_t at) -> uint32_t { return bytes[at] | bytes[at + 1] << 8; };
  uint32_t at = kFirstExtended;
  for (size_t hops = 0; hops < bytes.size() && at >= kFirstExtended && at + 8 <= bytes.size();
       ++hops) {
    if (word(at) == kAcs) return (word(at + 6) & kRedirectRequestsOrCompletions) != 0;
    at = word(at + 2) >> 4;
  }
  return false;
}

}  // namespace

void ReadDevices(const fs::path& sysfs, Host& host) {
  for (const fs::path& device : Children(sysfs / "bus/pci/devices")) {
    const std::string vendor = FirstLine(device / "vendor");
    const std::string kind = FirstLine(device / "class");
    host.nvidia_card = host.nvidia_card || (vendor == "0x10de" && kind.starts_with("0x03"));
    host.rdma_card = host.rdma_card || (vendor == "0x15b3" && kind.starts_with("0x02"));
  }
  host.peermem = !FirstLine(sysfs / "module/nvidia_peermem/version").empty();
  for (const fs::path& device : Children(sysfs / "class/infiniband")) {
    for (const fs::path& port : Children(device / "ports")) {
      Nic nic{.device = device.filename(),
              .active = FirstLine(port / "state").ends_with(": ACTIVE"),
              .ethernet = FirstLine(port / "link_layer") == "Ethernet",
              .software = !FirstLine(device / "parent").empty(),
              .unsupported = UnsupportedKind(device)};
      if (!absl::SimpleAtoi(port.filename().string(), &nic.port)) continue;
      nic.pci = Topology(sysfs).Nic(nic.device, nic.port);
      ReadGids(port, nic);
      host.nics.push_back(std::move(nic));
    }
  }
}

void ReadPciSettings(const fs::path& sysfs, Host& host) {
  const auto read = [&](const PciDevice& device) {
    for (const std::string& address : device.path) {
      const fs::path folder = sysfs / "bus/pci/devices" / address;
      if (&address == &device.path.back()) {
        host.iommu_translates[address] = FirstLine(folder / "iommu_group/type").starts_with("DMA");
      } else if (const std::optional<bool> redirects = RedirectsPeers(folder / "config")) {
        host.acs_redirects[address] = *redirects;
      }
    }
  };
  for (const Gpu& gpu : host.gpus) read(gpu.pci);
  for (const Nic& nic : host.nics) read(nic.pci);
}

}  // namespace ckptd::doctor
