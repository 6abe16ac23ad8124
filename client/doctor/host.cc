// Asking the drivers, and trying what can be tried with no server.
#include "client/doctor/host.h"

#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <span>

#include "client/memory/device.h"
#include "client/memory/memory_map.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/rdma/verbs.h"

namespace ckptd::doctor {
namespace {

absl::Status TryFirstGpu(Host& host) {
  ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> bytes, client::AllocateOnGpu(kSlotBytes));
  client::MemoryMap memories;
  ASSIGN_OR_RETURN(const client::Mapping mapping, memories.Find(bytes.get()));
  host.exported = mapping.memory->Export({bytes.get(), kSlotBytes}).status();
  host.gds = mapping.memory->CheckFileAccess(false);
  host.native_gds = mapping.memory->CheckFileAccess(true);
  return absl::OkStatus();
}

absl::Status ExamineGpus(Host& host) {
  ASSIGN_OR_RETURN(const std::vector<client::GpuFacts> all, client::DescribeGpus());
  if (all.empty()) return absl::UnavailableError("CUDA sees no GPU");
  host.allocated = TryFirstGpu(host);
  for (const client::GpuFacts& gpu : all) {
    host.gpus.push_back({absl::StrCat("GPU ", host.gpus.size()), gpu.model, gpu.memory_bytes,
                         client::Bar1Of(gpu.bus_address), Topology().Gpu(gpu.bus_address)});
  }
  return absl::OkStatus();
}

absl::Status TryNic(Nic& nic) {
  int count = 0;
  const Owned<ibv_device*, ibv_free_device_list> list(ibv_get_device_list(&count));
  const std::span devices(list.get(), count);
  const auto found = std::ranges::find(devices, nic.device, ibv_get_device_name);
  if (found == devices.end()) return absl::UnavailableError("libibverbs does not find it");
  const Owned<ibv_context, ibv_close_device> context(ibv_open_device(*found));
  if (context == nullptr) return ErrnoError(errno, "cannot open it");
  if (ibv_port_attr port{}; ibv_query_port(context.get(), nic.port, &port) == 0) {
    nic.mtu = 128 << port.active_mtu;
  }
  ASSIGN_OR_RETURN(const ProtectionDomain domain, AllocateDomain(context.get()));
  ASSIGN_OR_RETURN(const Pages lane, Pages::Allocate(kLaneBytes));
  nic.registered = RegisterMemory(domain.get(), lane.bytes(), IBV_ACCESS_LOCAL_WRITE).status();
  nic.dma_buf = TakesDmaBuf(domain.get());
  return absl::OkStatus();
}

void ExamineNics(const DeviceChoice& devices, Host& host) {
  if (host.nics.empty()) return;
  host.rdma_cm = OpenEventChannel().status();
  host.ports = FindRdmaPorts(devices).value_or(std::vector<RdmaPort>());
  host.absent_devices = devices.Absent();
  host.lacking_arp_ignore = InterfacesLackingArpIgnore(host.ports);
  for (Nic& nic : host.nics) {
    nic.chosen = devices.Admits(nic.device, nic.port);
    if (!nic.wanted()) continue;
    nic.opened = TryNic(nic);
    const auto found = std::ranges::find_if(host.ports, [&](const RdmaPort& one) {
      return one.device == nic.device && one.number == nic.port;
    });
    if (found != host.ports.end()) nic.address = found->interface.address.Numeric().host;
  }
}

absl::Status TryIoUring() {
  io_uring_params parameters{};
  const Fd ring(static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters)));
  return ring.valid() ? absl::OkStatus() : ErrnoError(errno, "it cannot be set up");
}

}  // namespace

Host ExamineHost(const client::RdmaOptions& options) {
  Host host{.driver = client::DriverVersion(),
            .staging = options.staging,
            .locked_memory_limit = LockedMemoryLimit(),
            .io_uring = TryIoUring()};
  ReadDevices("/sys", host);
  host.cuda = ExamineGpus(host);
  ExamineNics(options.devices, host);
  ReadPciSettings("/sys", host);
  return host;
}

}  // namespace ckptd::doctor
