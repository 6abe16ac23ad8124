// Two GPUs, their contexts and their memory. Addresses with no memory behind them fault.

#include <cuda.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <vector>

#include "common/limits.h"
#include "tests/support/cuda/fake_folder.h"

namespace {

using ckptd::kGiB;
using ckptd::kMiB;

constexpr size_t kPage = 2 * kMiB;
constexpr size_t kCapacity = kGiB;

std::array<std::atomic<int>, 2>
    retained;  // A context, and its one stream, is an element's address.
thread_local std::vector<CUcontext> current;
std::mutex mapping;
std::map<CUdeviceptr, size_t> mapped;

size_t FreeBytes() {
  const std::lock_guard lock(mapping);
  size_t free = ckptd::test::FakeHas("full") ? 2 * kPage : kCapacity;
  for (const auto& [address, size] : mapped) free -= std::min(free, size);
  return free;
}

void* Pointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

CUresult Unless(bool wrong) { return wrong ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return Unless(current.empty()); }

CUresult cuDeviceGetCount(int* count) {
  *count = retained.size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return Unless(static_cast<size_t>(ordinal) >= retained.size());
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::ranges::fill(uuid->bytes, static_cast<char>(0xA0 + device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&retained[device]);
  return Unless(retained[device]++ < 0);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return Unless(retained[device]-- <= 0); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  *active = retained[device] > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = reinterpret_cast<CUstream>(current.back());
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(stream);
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = FreeBytes();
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
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(start);
  return Unless(size % kPage != 0 || start == MAP_FAILED);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(mapping);
  return Unless(mapped.contains(address) || munmap(Pointer(address), size) != 0);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle*, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  return size > FreeBytes() ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  const std::lock_guard lock(mapping);
  return Unless(!mapped.emplace(address, size).second);
}

// New memory need not be zeroes.
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc*, size_t) {
  if (mprotect(Pointer(address), size, PROT_READ | PROT_WRITE) != 0) return Unless(true);
  std::memset(Pointer(address), 0xEE, 4096);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(mapping);
  return Unless(mapped.erase(address) == 0 || madvise(Pointer(address), size, MADV_DONTNEED) != 0 ||
                mprotect(Pointer(address), size, PROT_NONE) != 0);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  *address = reinterpret_cast<CUdeviceptr>(new char[size]);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  delete[] static_cast<char*>(Pointer(address));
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
