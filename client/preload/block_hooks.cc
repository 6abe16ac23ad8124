#include "client/preload/block_hooks.h"

#include <bit>
#include <mutex>
#include <vector>

#include "client/preload/process.h"

namespace ckptd::preload {

CUresult CreateBlock(Call& /*call*/, Blocks::Handle* name, size_t bytes,
                     const CUmemAllocationProp* kind, uint64_t flags) {
  const std::lock_guard lock(ThisProcess().mutex);
  return ThisProcess().blocks.Create(name, bytes, kind, flags);
}

CUresult MapBlock(Call& /*call*/, CUdeviceptr address, size_t bytes, size_t offset,
                  Blocks::Handle name, uint64_t flags) {
  const std::lock_guard lock(ThisProcess().mutex);
  return ThisProcess().blocks.Map(address, bytes, offset, name, flags);
}

CUresult SetBlockAccess(Call& /*call*/, CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* access, size_t count) {
  const std::lock_guard lock(ThisProcess().mutex);
  return ThisProcess().blocks.SetAccess(address, bytes, {access, count});
}

CUresult UnmapBlock(Call& /*call*/, CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(ThisProcess().mutex);
  return ThisProcess().blocks.Unmap(address, bytes);
}

CUresult RetainBlock(Call& /*call*/, Blocks::Handle* name, CUdeviceptr address) {
  const std::lock_guard lock(ThisProcess().mutex);
  // Libraries ask this to learn whether the memory is from cuMemAlloc.
  if (ThisProcess().allocations.Find(address) != nullptr) return CUDA_ERROR_INVALID_VALUE;
  return ThisProcess().blocks.Retain(name, address);
}

CUresult ReleaseBlock(Call& /*call*/, Blocks::Handle name) {
  const std::lock_guard lock(ThisProcess().mutex);
  return ThisProcess().blocks.Unretain(name);
}

CUresult ExportBlock(Call& call) {
  const Blocks::Handle name = call.words[1];
  RETURN_IF_CUDA_FAILS(WithHandles(call, {1}));
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().blocks.Share(name, kExportsMemory);
  return CUDA_SUCCESS;
}

CUresult AdoptBlock(Call& call, Blocks::Handle* name) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  const std::lock_guard lock(ThisProcess().mutex);
  *name = ThisProcess().blocks.Adopt(*name, kImportsMemory);
  return CUDA_SUCCESS;
}

CUresult MapArrays(Call& call, const CUarrayMapInfo* maps, unsigned count) {
  if (maps == nullptr) return call.Proceed();
  std::vector<CUarrayMapInfo> real(maps, maps + count);
  for (CUarrayMapInfo& map : real) {
    const std::lock_guard lock(ThisProcess().mutex);
    map.memHandle.memHandle = ThisProcess().blocks.Real(map.memHandle.memHandle);
  }
  call.words[0] = std::bit_cast<uint64_t>(real.data());
  return call.Proceed();
}

CUresult WithHandles(Call& call, std::initializer_list<size_t> arguments) {
  for (const size_t argument : arguments) {
    const std::lock_guard lock(ThisProcess().mutex);
    call.words[argument] = ThisProcess().blocks.Real(call.words[argument]);
  }
  return call.Proceed();  // Without the lock, since a multicast call waits for other threads.
}

}  // namespace ckptd::preload
