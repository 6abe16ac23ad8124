#include "client/rdma/nic_domain.h"

#include <algorithm>
#include <bit>
#include <cerrno>

#include "client/rdma/windows.h"

namespace ckptd::client {

absl::StatusOr<std::unique_ptr<NicDomain>> NicDomain::Open(const RdmaPort& port, bool written) {
  ibv_device_attr limits{};
  if (const int error = ibv_query_device(port.context, &limits))
    return VerbsError(error, "query the limits", port.context);
  ASSIGN_OR_RETURN(ProtectionDomain domain, AllocateDomain(port.context));
  return std::unique_ptr<NicDomain>(
      new NicDomain(port, std::move(domain), std::bit_floor(limits.max_mr_size), written));
}

int NicDomain::access() const {
  return (written_ ? IBV_ACCESS_LOCAL_WRITE : 0) | IBV_ACCESS_RELAXED_ORDERING;
}

std::vector<NicDomain::Part> NicDomain::Register(Memory& memory, std::span<std::byte> window,
                                                 bool checked) {
  const auto first_allocation = [&](std::span<std::byte> bytes) {
    return bytes.first(
        std::min<size_t>(bytes.size(), EndOf(memory.Enclose(bytes.first(1))) - bytes.data()));
  };
  std::vector<Part> parts;
  for (std::span<std::byte> left : CutIntoWindows({window}, largest_, false)) {
    Part part{left, RegisterWhole(memory, left, checked)};
    if (part.region.ok() || memory.on_host() || first_allocation(left).size() == left.size()) {
      parts.push_back(std::move(part));
      continue;
    }
    // nvidia-peermem takes one mapping at a time, and a dma-buf only mappings that are alike.
    for (; !left.empty(); left = left.subspan(parts.back().bytes.size())) {
      const std::span<std::byte> bytes = first_allocation(left);
      absl::StatusOr<MemoryRegion> region = RegisterWhole(memory, bytes, checked);
      parts.push_back({region.ok() ? bytes : left, std::move(region)});
    }
  }
  return parts;
}

absl::StatusOr<MemoryRegion> NicDomain::RegisterWhole(Memory& memory, std::span<std::byte> bytes,
                                                      bool checked) {
  if (memory.on_host()) return ByAddress(memory, bytes, checked);
  if (peermem_first_) {
    if (absl::StatusOr<MemoryRegion> region = ByAddress(memory, bytes, false); region.ok())
      return region;
  }
  absl::StatusOr<MemoryRegion> exported = ByDmaBuf(memory, bytes);
  if (exported.ok()) return exported;
  absl::StatusOr<MemoryRegion> pinned = ByAddress(memory, bytes, false);
  if (pinned.ok()) {
    peermem_first_ = true;
    return pinned;
  }
  const bool shortage =
      absl::IsResourceExhausted(exported.status()) || absl::IsResourceExhausted(pinned.status());
  return Error(shortage ? Code::kResourceExhausted : Code::kUnavailable,
               exported.status().message(), ", and ", pinned.status().message());
}

absl::StatusOr<MemoryRegion> NicDomain::ByDmaBuf(Memory& memory, std::span<std::byte> bytes) {
  ASSIGN_OR_RETURN(const DmaBuf exported, memory.Export(bytes));
  // With the pointer as its iova, work requests address it as they do host memory.
  MemoryRegion region(ibv_reg_dmabuf_mr(get(), exported.offset, bytes.size(),
                                        reinterpret_cast<uintptr_t>(bytes.data()),
                                        exported.fd.get(), access()));
  if (region == nullptr) {
    const int error = errno;
    absl::Status failure = VerbsError(error, "register a dma-buf", domain_->context);
    if (error == EOPNOTSUPP || error == EPROTONOSUPPORT) return failure;
    return absl::ResourceExhaustedError(failure.message());
  }
  Note("dma-buf");
  return region;
}

absl::StatusOr<MemoryRegion> NicDomain::ByAddress(Memory& memory, std::span<std::byte> bytes,
                                                  bool checked) {
  if (!checked) RETURN_IF_ERROR(memory.CheckPinnable(bytes, written_));
  absl::StatusOr<MemoryRegion> region = RegisterOwn(bytes);
  if (!region.ok()) {
    // Drivers do not agree on the error number for a full BAR1.
    const bool shortage = errno == ENOMEM || !memory.on_host();
    return shortage ? absl::ResourceExhaustedError(region.status().message()) : region.status();
  }
  Note(memory.on_host() ? "host" : "peermem");
  return region;
}

absl::StatusOr<MemoryRegion> NicDomain::RegisterOwn(std::span<std::byte> bytes) const {
  return RegisterMemory(get(), bytes, access());
}

void NicDomain::Note(const char* way) {
  const absl::MutexLock lock(&mutex_);
  registrations_.insert(way);
}

std::set<std::string> NicDomain::registrations() const {
  const absl::MutexLock lock(&mutex_);
  return registrations_;
}

bool PeermemNeed::Holds(Memory& gpu, const DeviceChoice& devices) {
  const NicAccess access = gpu.nic_access();
  if (!access.peermem || !access.dma_buf) return access.peermem;
  std::call_once(asked_, [&] {
    for (const RdmaPort& port : FindRdmaPorts(devices).value_or(std::vector<RdmaPort>())) {
      const absl::StatusOr<ProtectionDomain> domain = AllocateDomain(port.context);
      if (port.CheckUsable().ok() && domain.ok() && !TakesDmaBuf(domain->get()))
        nics_take_dma_buf_ = false;
    }
  });
  return !nics_take_dma_buf_;
}

}  // namespace ckptd::client
