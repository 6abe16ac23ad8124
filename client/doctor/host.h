// What this host has for moving checkpoints, as plain values.
#ifndef CKPTD_CLIENT_DOCTOR_HOST_H_
#define CKPTD_CLIENT_DOCTOR_HOST_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/memory/nvml.h"
#include "client/rdma/options.h"
#include "common/rdma/ports.h"
#include "common/topology.h"

namespace ckptd::doctor {

struct Gpu {
  std::string name;  // Such as "GPU 0".
  std::string model;
  uint64_t memory_bytes = 0;
  std::optional<client::Bar1> bar1;
  PciDevice pci;
};

// One port of an RDMA device.
struct Nic {
  std::string device;
  int port = 1;
  bool active = false;
  bool ethernet = false;
  bool software = false;
  const char* unsupported = nullptr;  // "EFA" or "iWARP", if it is that.
  bool chosen = true;
  std::string interface;
  bool roce_v2 = false;  // It has such a GID, for an address that can be routed.
  PciDevice pci;

  // These take verbs.
  absl::Status opened;
  absl::Status registered;  // A lane's worth of host memory.
  bool dma_buf = false;
  int mtu = 0;
  std::string address;

  std::string name() const { return port == 1 ? device : device + " port " + std::to_string(port); }
  bool wanted() const { return chosen && unsupported == nullptr; }
  bool usable() const { return wanted() && active && opened.ok() && !address.empty(); }
};

struct Host {
  absl::Status cuda;         // Why there are no GPUs.
  bool nvidia_card = false;  // On the PCI bus, with a driver or not.
  std::string driver;
  std::vector<Gpu> gpus;
  absl::Status allocated;  // Some memory on the first GPU.
  absl::Status exported;   // That memory, as a dma-buf.
  bool peermem = false;
  absl::Status gds;
  absl::Status native_gds;

  bool rdma_card = false;
  std::vector<Nic> nics;
  absl::Status rdma_cm;
  std::vector<RdmaPort> ports;  // The chosen ones that have addresses.
  std::vector<std::string> lacking_arp_ignore;
  std::vector<std::string> absent_devices;  // That were chosen.
  client::Staging staging = client::Staging::kAuto;
  std::optional<uint64_t> locked_memory_limit;
  absl::Status io_uring;

  // By bus address. A bridge whose configuration cannot be read is left out.
  std::map<std::string, bool> acs_redirects;
  std::map<std::string, bool> iommu_translates;

  bool can_use_gpu() const { return !gpus.empty() && allocated.ok(); }
};

Host ExamineHost(const client::RdmaOptions& options);

// The parts of that which only read sysfs. The second needs the GPUs and the NICs.
void ReadDevices(const std::filesystem::path& sysfs, Host& host);
void ReadPciSettings(const std::filesystem::path& sysfs, Host& host);

}  // namespace ckptd::doctor

#endif  // CKPTD_CLIENT_DOCTOR_HOST_H_
