#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/doctor/judge.h"
#include "common/limits.h"
#include "common/text.h"

namespace ckptd::doctor {
namespace {

using enum Verdict;
using absl::StrCat;

// A transfer takes up to half of either. With less, it has small windows and registers little
// ahead.
constexpr uint64_t kEnoughLockedBytes = kGiB;
constexpr uint64_t kEnoughBar1Bytes = 8 * kGiB;
constexpr int kBestMtu = 4096;

bool HasRdma(const Host& host) { return std::ranges::any_of(host.nics, &Nic::usable); }

bool HasDmaBuf(const Host& host) {
  return host.exported.ok() &&
         std::ranges::any_of(host.nics, [](const Nic& nic) { return nic.usable() && nic.dma_buf; });
}

bool IsStaged(const Host& host, const Gpu& gpu, const Nic& nic) {
  return !client::WhyStaged(host.staging, gpu.pci, nic.pci, nic.device).empty();
}

Finding JudgeAbsentGpu(const Host& host) {
  if (!host.nvidia_card && host.driver.empty()) {
    return {kNote, "gpu", "this host has no NVIDIA GPU, so only host memory can be saved"};
  }
  return {kProblem, "gpu", StrCat("there is an NVIDIA GPU, but ", host.cuda.message()),
          "see that nvidia-smi works here, that CUDA_VISIBLE_DEVICES does not hide the GPU, and "
          "that ckpt was built with nvcc on PATH"};
}

Finding JudgeBar1(const Gpu& gpu) {
  if (!gpu.bar1) return {kNote, "bar1", StrCat(gpu.name, ": NVML does not give its size")};
  const std::string text = StrCat(gpu.name, " has ", FormatBytes(gpu.bar1->free), " free of ",
                                  FormatBytes(gpu.bar1->total));
  if (gpu.bar1->free >= std::min(kEnoughBar1Bytes, gpu.memory_bytes)) return {kOk, "bar1", text};
  return {kWarning, "bar1", text + "; memory that does not fit is staged over rdma",
          gpu.bar1->total < kEnoughBar1Bytes
              ? "turn on Resizable BAR and Above 4G Decoding in the firmware"
              : "see what holds it, with nvidia-smi -q -d MEMORY"};
}

void JudgeGpus(const Host& host, Findings& findings) {
  if (host.gpus.empty()) return findings.push_back(JudgeAbsentGpu(host));
  for (const Gpu& gpu : host.gpus) {
    findings.push_back(
        {kOk, "gpu",
         StrCat(gpu.name, " is an ", gpu.model, " with ", FormatBytes(gpu.memory_bytes),
                host.driver.empty() ? "" : ", driver ", host.driver)});
  }
  for (const Gpu& gpu : host.gpus) findings.push_back(JudgeBar1(gpu));
  if (!host.allocated.ok()) {
    return findings.push_back(
        {kProblem, "gpu", StrCat("GPU 0 cannot be tried: ", host.allocated.message()),
         "end the job that fills or holds it, or choose another with CUDA_VISIBLE_DEVICES"});
  }

  const Verdict lacking = HasRdma(host) && !HasDmaBuf(host) && !host.peermem ? kWarning : kNote;
  if (!host.exported.ok()) {
    findings.push_back({lacking, "dma-buf", std::string(host.exported.message()),
                        "install NVIDIA's open kernel module, 515 or later"});
  } else if (HasRdma(host) && !HasDmaBuf(host)) {
    findings.push_back(
        {lacking, "dma-buf", "the GPU exports its memory, but no NIC can take it",
         "use Linux 5.12 or later, and a NIC whose driver has dma-buf, such as mlx5"});
  } else {
    findings.push_back({kOk, "dma-buf",
                        HasRdma(host) ? "the GPU exports its memory, and the NIC can take it"
                                      : "the GPU exports its memory"});
  }
  if (host.peermem) {
    findings.push_back({kOk, "peermem", "nvidia-peermem is loaded"});
  } else if (lacking == kWarning) {
    findings.push_back(
        {kWarning, "peermem",
         "nvidia-peermem is not loaded either, so rdma stages GPU memory in the host's",
         "mend dma-buf, or with NVIDIA's OFED run modprobe nvidia-peermem"});
  } else {
    findings.push_back(
        {kNote, "peermem", "nvidia-peermem is not loaded; only rdma without dma-buf needs it"});
  }
  if (host.native_gds.ok()) {
    findings.push_back({kOk, "gds", "GPUDirect Storage is native"});
  } else {
    findings.push_back({kNote, "gds",
                        host.gds.ok() ? StrCat("cuFile has only its compatibility mode: ",
                                               host.native_gds.message())
                                      : std::string(host.gds.message()),
                        "install nvidia-gds, if ckptd is to run on this host with NVMe drives"});
  }
}

// Ports that are not in use are common, beside one that is.
Finding JudgeNic(const Nic& nic, Verdict unusable) {
  const std::string interface = nic.interface.empty() ? "its interface" : nic.interface;
  if (nic.unsupported != nullptr) {
    return {kNote, "rdma",
            StrCat(nic.name(), " is ", nic.unsupported,
                   ", which ckptd does not support; tcp works over it"),
            nic.unsupported == absl::string_view("iWARP")
                ? "if the NIC also has a RoCE v2 mode, switch it to that"
                : ""};
  }
  if (!nic.chosen)
    return {kNote, "rdma", StrCat(nic.name(), " is left out by ", client::kDevicesVariable)};
  if (!nic.opened.ok()) {
    return {unusable, "rdma", StrCat(nic.name(), ": ", nic.opened.message()),
            "install ibverbs-providers, run modprobe ib_uverbs, and let this user or container "
            "open /dev/infiniband"};
  }
  if (!nic.active) {
    return {unusable, "rdma", nic.name() + " is down",
            nic.ethernet ? "check its cable, and bring " + interface + " up"
                         : "check its cable, and that a subnet manager runs"};
  }
  if (nic.address.empty()) {
    return {unusable, "rdma", nic.name() + " has no IP address, which connections need",
            nic.ethernet ? "give " + interface + " one; a container needs the host's network"
                         : "run modprobe ib_ipoib, and give its interface one"};
  }
  return {kOk, "rdma",
          StrCat(nic.name(), " is active at ", nic.address, ": ",
                 nic.software ? "in software, and so no faster than tcp"
                              : StrCat(nic.ethernet ? "Ethernet, " : "InfiniBand, ",
                                       nic.pci.gigabits, " Gb/s"),
                 ", MTU ", nic.mtu, nic.roce_v2 ? ", with a RoCE v2 GID" : "")};
}

void JudgeNics(const Host& host, Findings& findings) {
  if (host.nics.empty()) {
    findings.push_back(
        host.rdma_card
            ? Finding{kWarning, "rdma", "there is a Mellanox NIC, but no RDMA device",
                      "install rdma-core, and run modprobe mlx5_ib"}
            : Finding{kNote, "rdma",
                      "this host has no RDMA device, so other hosts are reached over tcp"});
    return;
  }
  if (!host.rdma_cm.ok() && std::ranges::any_of(host.nics, [](const Nic& nic) {
        return nic.wanted() && nic.opened.ok();
      })) {
    findings.push_back({kProblem, "rdma", std::string(host.rdma_cm.message()),
                        "install librdmacm1, run modprobe rdma_ucm, and let this user or container "
                        "open /dev/infiniband"});
    return;
  }
  for (const Nic& nic : host.nics) {
    findings.push_back(JudgeNic(nic, HasRdma(host) ? kNote : kProblem));
    if (!nic.usable()) continue;
    if (nic.ethernet && !nic.roce_v2) {
      findings.push_back({kWarning, "gid",
                          nic.name() + " has no RoCE v2 GID, so it reaches only its own subnet",
                          "turn on RoCE v2 in its firmware and driver"});
    }
    if (nic.mtu < kBestMtu) {
      findings.push_back(
          {kWarning, "mtu",
           StrCat(nic.name(), " has an MTU of ", nic.mtu, ", which is slower than ", kBestMtu),
           nic.ethernet ? StrCat("ip link set ", nic.interface,
                                 " mtu 9000, and likewise on the server and the switches")
                        : "raise it in the subnet manager"});
    }
  }
  for (const std::string& device : host.absent_devices) {
    findings.push_back(
        {kWarning, "rdma",
         StrCat(client::kDevicesVariable, " names ", device, ", which this host does not have"),
         "compare the name with those that rdma link prints"});
  }
  if (!host.lacking_arp_ignore.empty()) findings.push_back(JudgeArp(host.lacking_arp_ignore, ""));
}

Finding JudgeMemlock(const Host& host) {
  const auto refused = std::ranges::find_if(
      host.nics, [](const Nic& nic) { return nic.usable() && !nic.registered.ok(); });
  if (!host.locked_memory_limit) {
    if (refused == host.nics.end()) return {kOk, "memlock", "this process may lock any amount"};
    return {kProblem, "memlock", std::string(refused->registered.message()),
            "see what dmesg says of the NIC"};
  }
  const std::string limit = "the limit is " + FormatBytes(*host.locked_memory_limit);
  if (refused != host.nics.end()) {
    return {kProblem, "memlock", StrCat(limit, ", so ", refused->name(), " cannot register memory"),
            kMemlockFix};
  }
  if (*host.locked_memory_limit >= kEnoughLockedBytes) return {kOk, "memlock", limit};
  if (!HasRdma(host)) return {kNote, "memlock", limit + "; only rdma needs more"};
  return {kWarning, "memlock", limit + ", so large transfers over rdma may be staged", kMemlockFix};
}

// Peers under one switch reach each other there, unless a port on the way sends them upwards.
Finding JudgeAcs(const Host& host, const Gpu& gpu, const Nic& nic) {
  std::set<std::string> redirecting;
  const size_t shared =
      std::ranges::mismatch(gpu.pci.path, nic.pci.path).in1 - gpu.pci.path.begin();
  for (const PciDevice* end : {&gpu.pci, &nic.pci}) {
    for (size_t at = shared; at + 1 < end->path.size(); ++at) {
      const auto bridge = host.acs_redirects.find(end->path[at]);
      if (bridge == host.acs_redirects.end()) {
        return {kNote, "acs", gpu.name + ": its bridges' settings cannot be read",
                "run this as root, on the host"};
      }
      if (bridge->second) redirecting.insert(bridge->first);
    }
  }
  const std::string pair = StrCat("between ", gpu.name, " and ", nic.name());
  if (redirecting.empty()) return {kOk, "acs", "nothing redirects traffic " + pair};
  return {kWarning, "acs",
          StrCat("traffic ", pair, " is sent through the CPU by ", absl::StrJoin(redirecting, ", "),
                 "; that is slow, and may fail"),
          StrCat("turn ACS off in the firmware, or run setpci -s ", *redirecting.begin(),
                 " ECAP_ACS+6.w=0 for each; a virtual machine needs ATS on the NIC instead")};
}

void JudgePci(const Host& host, Findings& findings) {
  constexpr std::array kDistances = {"under the same switch", "under the same root complex",
                                     "on the same NUMA node", "far"};
  if (host.gpus.empty() || !HasRdma(host)) return;
  for (const Gpu& gpu : host.gpus) {
    std::vector<std::pair<Distance, const Nic*>> nics;
    for (const Nic& nic : host.nics) {
      if (nic.usable()) nics.emplace_back(DistanceBetween(gpu.pci, nic.pci), &nic);
    }
    std::ranges::sort(nics);
    const std::string text =
        gpu.name + ": " + absl::StrJoin(nics, ", ", [&](std::string* out, const auto& one) {
          absl::StrAppend(out, one.second->name(), " is ",
                          kDistances[static_cast<size_t>(one.first)]);
        });
    const bool near = nics[0].first <= Distance::kSameRootComplex;
    const bool staged = IsStaged(host, gpu, *nics[0].second);
    findings.push_back({near ? kOk : kWarning, "distance",
                        text + (staged ? "; its memory is staged" : ""),
                        near ? ""
                             : "put a NIC under the GPU's root complex; in a virtual machine, pass "
                               "the host's PCI topology on"});
    if (nics[0].first == Distance::kSameSwitch)
      findings.push_back(JudgeAcs(host, gpu, *nics[0].second));
  }
  std::vector<std::string> translated;
  for (const auto& [address, translates] : host.iommu_translates) {
    if (translates) translated.push_back(address);
  }
  findings.push_back(
      translated.empty()
          ? Finding{kOk, "iommu", "it is off, or passes the GPUs' and NICs' addresses through"}
          : Finding{
                kWarning, "iommu",
                StrCat("it translates the addresses of ", ListSome(translated, translated.size()),
                       ", which slows or breaks direct transfers"),
                "boot with iommu=pt"});
}

}  // namespace

Findings JudgeHost(const Host& host) {
  Findings findings;
  JudgeGpus(host, findings);
  JudgeNics(host, findings);
  findings.push_back(JudgeMemlock(host));
  JudgePci(host, findings);
  findings.push_back(
      host.io_uring.ok()
          ? Finding{kOk, "io_uring", "a ckptd on this host can use it"}
          : Finding{kNote, "io_uring",
                    StrCat(host.io_uring.message(), "; a ckptd on this host would use threads"),
                    kUringFix});
  return findings;
}

std::string ExpectedPath(const Host& host) {
  const bool rdma = std::ranges::any_of(
      host.nics, [](const Nic& nic) { return nic.usable() && nic.registered.ok(); });
  const std::string transport = rdma ? "rdma" : "tcp";
  if (!host.can_use_gpu()) return transport + ", from host memory";
  const bool direct = std::ranges::any_of(host.nics, [&](const Nic& nic) {
    return nic.usable() && !IsStaged(host, host.gpus[0], nic);
  });
  if (!rdma || !direct || (!HasDmaBuf(host) && !host.peermem))
    return transport + ", from GPU memory through host buffers";
  return StrCat("rdma, straight from GPU memory by ", HasDmaBuf(host) ? "dma-buf" : "peermem");
}

}  // namespace ckptd::doctor
