#include "client/preload/allocations.h"

#include <iterator>
#include <utility>

namespace ckptd::preload {
namespace {

bool GpuHas(CUdevice gpu, CUdevice_attribute attribute) {
  int value = 0;
  return cuDeviceGetAttribute(&value, attribute, gpu) == CUDA_SUCCESS && value != 0;
}

bool AllGpusReach(CUdevice gpu) {
  int count = 0;
  cuDeviceGetCount(&count);
  for (CUdevice other = 0; other < count; ++other) {
    int can = 0;
    if (other != gpu && (cuDeviceCanAccessPeer(&can, other, gpu) != CUDA_SUCCESS || can == 0))
      return false;
  }
  return true;
}

CUmemAccessDesc FullAccess(CUdevice gpu) {
  return {{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

}  // namespace

std::optional<Allocations::Recipe> Allocations::FindRecipe(CUdevice gpu) {
  Recipe recipe{};
  recipe.kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  recipe.kind.location = FullAccess(gpu).location;
  recipe.kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  recipe.kind.allocFlags.gpuDirectRDMACapable =
      GpuHas(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  if (!GpuHas(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) ||
      cuMemGetAllocationGranularity(&recipe.page_bytes, &recipe.kind,
                                    CU_MEM_ALLOC_GRANULARITY_MINIMUM) != CUDA_SUCCESS) {
    why_left_to_driver_ = "its GPU lacks CUDA's virtual memory management";
  } else if (!AllGpusReach(gpu)) {
    why_left_to_driver_ =
        "it sees GPUs that cannot reach each other's memory; if it needs only one, start it with "
        "CUDA_VISIBLE_DEVICES";
  } else {
    return recipe;
  }
  return std::nullopt;
}

std::optional<CUdeviceptr> Allocations::Allocate(size_t bytes, CUcontext context, CUdevice gpu) {
  UseGpu(gpu);
  if (bytes < kLeastBytes) return std::nullopt;
  const auto [known, first] = recipes_.try_emplace(gpu);
  if (first) known->second = FindRecipe(gpu);
  const std::optional<Recipe>& recipe = known->second;
  if (!recipe || bytes > SIZE_MAX - recipe->page_bytes) return std::nullopt;
  Allocation allocation{
      .bytes = bytes,
      .mapped_bytes = (bytes + recipe->page_bytes - 1) / recipe->page_bytes * recipe->page_bytes,
      .context = context};
  if (blocks_.Create(&allocation.block, allocation.mapped_bytes, &recipe->kind, 0) !=
          CUDA_SUCCESS ||
      Place(allocation) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return allocation.address;
}

CUresult Allocations::Place(Allocation& allocation) {
  std::vector<CUmemAccessDesc> access;
  access.reserve(gpus_.size());
  for (const CUdevice gpu : gpus_) access.push_back(FullAccess(gpu));
  const size_t bytes = allocation.mapped_bytes;
  CUresult result = cuMemAddressReserve(&allocation.address, bytes, 0, 0, 0);
  if (result == CUDA_SUCCESS) {
    result = blocks_.Map(allocation.address, bytes, 0, allocation.block, 0);
    if (result == CUDA_SUCCESS) result = blocks_.SetAccess(allocation.address, bytes, access);
    if (result != CUDA_SUCCESS) Unmap(allocation);
  }
  blocks_.Unretain(allocation.block);
  if (result == CUDA_SUCCESS) allocations_.emplace(allocation.address, allocation);
  return result;
}

Allocation* Allocations::Find(CUdeviceptr address) {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  Allocation& last = std::prev(after)->second;
  return address - last.address < last.bytes ? &last : nullptr;
}

Allocation* Allocations::Find(const Secret& secret, CUcontext opened_in) {
  if (secret == Secret()) return nullptr;
  for (auto& [address, allocation] : allocations_) {
    if (allocation.secret == secret &&
        (allocation.opens > 0 ? allocation.context : nullptr) == opened_in) {
      return &allocation;
    }
  }
  return nullptr;
}

void Allocations::Free(CUdeviceptr address) {
  freed_.push_back(allocations_.extract(address).mapped());
}

std::vector<Allocation> Allocations::TakeFreed() { return std::exchange(freed_, {}); }

void Allocations::Unmap(const Allocation& freed) {
  blocks_.Unmap(freed.address, freed.mapped_bytes);
  cuMemAddressFree(freed.address, freed.mapped_bytes);
}

void Allocations::DropThoseOf(CUcontext context) {
  const auto drop = [&](const Allocation& allocation) {
    if (allocation.context == context) Unmap(allocation);
    return allocation.context == context;
  };
  std::erase_if(freed_, drop);
  std::erase_if(allocations_, [&](const auto& entry) { return drop(entry.second); });
}

void Allocations::UseGpu(CUdevice gpu) {
  if (!gpus_.insert(gpu).second) return;
  const CUmemAccessDesc access = FullAccess(gpu);
  for (const auto& [address, allocation] : allocations_)
    blocks_.SetAccess(address, allocation.mapped_bytes, {&access, 1});
}

}  // namespace ckptd::preload
