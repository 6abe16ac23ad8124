// The GPUs' memory. What the virtual memory calls make is a memfd named "gpu", and addresses with
// no memory behind them fault. As with the real driver, such memory has no context and no IPC
// handle.

#include <cuda.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include "common/fd.h"
#include "common/limits.h"
#include "tests/support/cuda/fake_folder.h"

namespace {

using ckptd::kGiB;
using ckptd::kMiB;
using Handle = CUmemGenericAllocationHandle;

constexpr size_t kPage = 2 * kMiB;
constexpr size_t kCapacity = kGiB;

struct Physical {
  ckptd::Fd fd;
  size_t bytes;
  CUmemAllocationProp kind;
  bool is_new = true;
};

struct Mapped {
  size_t bytes;
  std::shared_ptr<Physical> memory;
  std::map<int, CUmemAccess_flags> access{};
};

struct Memory {
  std::mutex mutex;
  std::map<Handle, std::shared_ptr<Physical>> handles;
  std::vector<Handle> free_handles;  // They are used again, in another order.
  std::map<CUdeviceptr, Mapped> mapped;
  std::map<CUdeviceptr, size_t> plain;

  size_t FreeBytes() const {
    std::set<const Physical*> all;
    for (const auto& [handle, memory] : handles) all.insert(memory.get());
    for (const auto& [address, mapping] : mapped) all.insert(mapping.memory.get());
    size_t free = ckptd::test::FakeHas("full") ? 2 * kPage : kCapacity;
    for (const Physical* memory : all) free -= std::min(free, memory->bytes);
    for (const auto& [address, bytes] : plain) free -= std::min(free, bytes);
    return free;
  }

  Handle Add(Physical memory) {
    if (free_handles.empty()) free_handles.push_back(handles.size() + 1);
    const Handle handle = free_handles.back();
    free_handles.pop_back();
    handles[handle] = std::make_shared<Physical>(std::move(memory));
    return handle;
  }

  // Empty unless the range is whole mappings.
  std::vector<CUdeviceptr> MappingsIn(CUdeviceptr address, size_t bytes) const {
    std::vector<CUdeviceptr> starts;
    CUdeviceptr at = address;
    for (; at < address + bytes && mapped.contains(at); at += mapped.at(at).bytes)
      starts.push_back(at);
    return at == address + bytes ? starts : std::vector<CUdeviceptr>();
  }
};

Memory& TheMemory() {
  static auto* const memory = new Memory();
  return *memory;
}

void* Pointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

CUresult Unless(bool wrong) { return wrong ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

void* Reserve(void* start, size_t bytes) {
  return mmap(start, bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start != nullptr ? MAP_FIXED : 0), -1,
              0);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(TheMemory().mutex);
  *free = TheMemory().FreeBytes();
  *total = kCapacity;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* page, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *page = kPage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  void* start = Reserve(nullptr, size);
  *address = reinterpret_cast<CUdeviceptr>(start);
  return Unless(size % kPage != 0 || start == MAP_FAILED);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(TheMemory().mutex);
  return Unless(TheMemory().mapped.contains(address) || munmap(Pointer(address), size) != 0);
}

CUresult cuMemCreate(Handle* handle, size_t size, const CUmemAllocationProp* kind,
                     unsigned long long) {
  ckptd::test::AwaitFakeUnlock();
  const bool fails = ckptd::test::FakeStepFails(getpid(), "create");
  const std::lock_guard lock(TheMemory().mutex);
  if (fails || size > TheMemory().FreeBytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  ckptd::Fd fd(memfd_create("gpu", MFD_CLOEXEC));
  if (size % kPage != 0 || ftruncate(fd.get(), static_cast<off_t>(size)) != 0) return Unless(true);
  *handle = TheMemory().Add({std::move(fd), size, *kind});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(Handle handle) {
  const std::lock_guard lock(TheMemory().mutex);
  if (TheMemory().handles.erase(handle) == 0) return Unless(true);
  TheMemory().free_handles.push_back(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* kind, Handle handle) {
  const std::lock_guard lock(TheMemory().mutex);
  if (!TheMemory().handles.contains(handle)) return Unless(true);
  *kind = TheMemory().handles[handle]->kind;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, Handle handle,
                  unsigned long long) {
  const std::lock_guard lock(TheMemory().mutex);
  const auto found = TheMemory().handles.find(handle);
  if (found == TheMemory().handles.end() || offset != 0 || size > found->second->bytes ||
      !TheMemory().mapped.emplace(address, Mapped{size, found->second}).second) {
    return Unless(true);
  }
  Physical& memory = *found->second;
  const std::vector<char> junk(std::exchange(memory.is_new, false) ? 4096 : 0, '\xEE');
  return Unless(
      pwrite(memory.fd.get(), junk.data(), junk.size(), 0) < 0 ||  // It need not be zeroes.
      mmap(Pointer(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory.fd.get(), 0) ==
          MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  const std::lock_guard lock(TheMemory().mutex);
  const std::vector<CUdeviceptr> starts = TheMemory().MappingsIn(address, size);
  for (const CUdeviceptr start : starts) {
    Mapped& mapping = TheMemory().mapped.at(start);
    for (const CUmemAccessDesc& one : std::span(access, count))
      mapping.access[one.location.id] = one.flags;
    int any = 0;  // The flags are those of mprotect.
    for (const auto& [gpu, flags] : mapping.access) any |= flags;
    mprotect(Pointer(start), mapping.bytes, any);
  }
  return Unless(starts.empty() || count == 0);
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* place,
                        CUdeviceptr address) {
  const std::lock_guard lock(TheMemory().mutex);
  if (!TheMemory().mapped.contains(address)) return Unless(true);
  *flags = TheMemory().mapped.at(address).access[place->id];
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  if (ckptd::test::FakeStepFails(getpid(), "unmap")) return CUDA_ERROR_UNKNOWN;
  const std::lock_guard lock(TheMemory().mutex);
  const std::vector<CUdeviceptr> starts = TheMemory().MappingsIn(address, size);
  for (const CUdeviceptr start : starts) TheMemory().mapped.erase(start);
  return Unless(starts.empty() || Reserve(Pointer(address), size) == MAP_FAILED);
}

CUresult cuMemExportToShareableHandle(void* fd, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long) {
  const std::lock_guard lock(TheMemory().mutex);
  const auto found = TheMemory().handles.find(handle);
  if (found == TheMemory().handles.end() || found->second->kind.requestedHandleTypes != type)
    return Unless(true);
  *static_cast<int*>(fd) = fcntl(found->second->fd.get(), F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* given, CUmemAllocationHandleType) {
  const std::lock_guard lock(TheMemory().mutex);
  ckptd::Fd fd(fcntl(static_cast<int>(reinterpret_cast<intptr_t>(given)), F_DUPFD_CLOEXEC, 0));
  const off_t size = lseek(fd.get(), 0, SEEK_END);
  if (size <= 0) return Unless(true);
  *handle = TheMemory().Add({std::move(fd), static_cast<size_t>(size), {}, false});
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* dma_buf, CUdeviceptr, size_t, CUmemRangeHandleType,
                                       unsigned long long) {
  *static_cast<int*>(dma_buf) = eventfd(0, EFD_CLOEXEC);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const std::lock_guard lock(TheMemory().mutex);
  if (size > kCapacity) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(new char[size]);
  TheMemory().plain[*address] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned) {
  return cuMemAlloc(address, size);
}

CUresult cuMemFree(CUdeviceptr address) {
  const std::lock_guard lock(TheMemory().mutex);
  if (TheMemory().plain.erase(address) == 0) return Unless(address != 0);
  delete[] static_cast<char*>(Pointer(address));
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const std::lock_guard lock(TheMemory().mutex);
  *handle = {};
  return Unless(!TheMemory().plain.contains(address));
}

// It knows no memory, so that libckpt takes all of it for the host's, and needs no kernels.
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  std::memcpy(Pointer(to), Pointer(from), size);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
  std::memset(Pointer(to), value, size);
  return CUDA_SUCCESS;
}

// The library asks this of each of its buffers, with a huge page more than it needs.
int madvise(void* start, size_t size, int advice) noexcept {
  size_t refused = 0;
  if (advice == MADV_DONTFORK &&
      std::ifstream(ckptd::test::InFakeFolder("no_host_memory")) >> refused &&
      size == refused + 2 * kMiB) {
    errno = ENOMEM;
    return -1;
  }
  return static_cast<int>(syscall(SYS_madvise, start, size, advice));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
