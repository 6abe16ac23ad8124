#include "client/preload/memory_hooks.h"

#include <mutex>
#include <shared_mutex>

#include "client/preload/process.h"

namespace ckptd::preload {
namespace {

std::optional<Allocation> AllocationAt(CUdeviceptr address) {
  const std::lock_guard lock(ThisProcess().mutex);
  const Allocation* found = ThisProcess().allocations.Find(address);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

// Corrects what the driver has said. The width of a flag is not documented, so only its first byte
// is written. Returns whether the answer is ours.
bool Correct(const Allocation& allocation, CUpointer_attribute attribute, void* value) {
  if (value == nullptr) return false;
  auto* const flag = static_cast<unsigned char*>(value);
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
    *static_cast<CUcontext*>(value) = allocation.context;
  } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
    *static_cast<size_t*>(value) = allocation.bytes;
  } else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) {
    *flag = 1;
  } else if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) {
    *flag = 0;
  } else if (attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) {
    *flag = allocation.sync_memops ? 1 : 0;
  } else {
    return false;
  }
  return true;
}

}  // namespace

std::optional<Owner> CurrentOwner() {
  Process& process = ThisProcess();
  Owner owner{};
  if (cuCtxGetCurrent(&owner.context) != CUDA_SUCCESS || cuCtxGetDevice(&owner.gpu) != CUDA_SUCCESS)
    return std::nullopt;
  const std::lock_guard lock(process.mutex);
  // The memory of a green context is that of the primary one.
  if (!process.made_contexts.contains(owner.context)) owner.context = PrimaryContext(owner.gpu);
  return owner.context != nullptr ? std::optional(owner) : std::nullopt;
}

CUresult AllocateMemory(Call& call, CUdeviceptr* address, size_t bytes) {
  if (const std::optional<Owner> owner = address != nullptr ? CurrentOwner() : std::nullopt) {
    const std::lock_guard lock(ThisProcess().mutex);
    if (const auto made = ThisProcess().allocations.Allocate(bytes, owner->context, owner->gpu)) {
      *address = *made;
      return CUDA_SUCCESS;
    }
  }
  return call.Proceed();
}

CUresult FreeMemory(Call& call, CUdeviceptr address) {
  Process& process = ThisProcess();
  std::unique_lock lock(process.mutex);
  const Allocation* allocation = process.allocations.Find(address);
  if (allocation == nullptr) {
    lock.unlock();
    // First, since another thread may get the address again. Should this fail, the driver refuses.
    process.sharing.End(address);
    return call.Proceed();
  }
  if (allocation->address != address || allocation->opens > 0) return CUDA_ERROR_INVALID_VALUE;
  process.allocations.Free(address);
  lock.unlock();
  return process.UnmapFreed();
}

CUresult GetAddressRange(Call& call, CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  const std::optional<Allocation> allocation = AllocationAt(address);
  if (!allocation) return call.Proceed();
  if (start != nullptr) *start = allocation->address;
  if (bytes != nullptr) *bytes = allocation->bytes;
  return CUDA_SUCCESS;
}

CUresult GetAttribute(Call& call, void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const CUresult result = call.Proceed();
  const std::optional<Allocation> allocation = AllocationAt(address);
  return allocation && Correct(*allocation, attribute, value) ? CUDA_SUCCESS : result;
}

CUresult GetAttributes(Call& call, unsigned count, const CUpointer_attribute* attributes,
                       void** values, CUdeviceptr address) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  if (const std::optional<Allocation> allocation = AllocationAt(address)) {
    for (unsigned at = 0; at < count; ++at) Correct(*allocation, attributes[at], values[at]);
  }
  return CUDA_SUCCESS;
}

// A block cannot have the only attribute that there is to set, but its whole context can.
CUresult SetAttribute(Call& call, const unsigned char* value, CUpointer_attribute attribute,
                      CUdeviceptr address) {
  const std::lock_guard lock(ThisProcess().mutex);
  Allocation* allocation = ThisProcess().allocations.Find(address);
  if (allocation == nullptr || value == nullptr || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
    return call.Proceed();
#if CUDA_VERSION >= 12010
  if (*value != 0) {
    const PushedContext pushed(allocation->context);
    unsigned flags = 0;
    RETURN_IF_CUDA_FAILS(cuCtxGetFlags(&flags));
    RETURN_IF_CUDA_FAILS(cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS));
  }
  allocation->sync_memops = *value != 0;
  return CUDA_SUCCESS;
#else
  return call.Proceed();
#endif
}

}  // namespace ckptd::preload
