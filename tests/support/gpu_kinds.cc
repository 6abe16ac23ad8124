#include "tests/support/gpu_kinds.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <bit>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/limits.h"

namespace ckptd::test {
namespace {

// The test does not link the driver, so that it starts without one.
template <typename Function>
Function* DriverCall(const char* name) {
  void* function = nullptr;
  Cuda(cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault, nullptr));
  return reinterpret_cast<Function*>(function);
}
#define DRIVER(name) DriverCall<decltype(name)>(#name)

class GpuBuffer final : public Buffer {
 public:
  GpuBuffer(std::shared_ptr<void> memory, size_t size) : memory_(std::move(memory)), size_(size) {
    Cuda(cudaMemset(memory_.get(), 0, size));
    Cuda(cudaDeviceSynchronize());
  }

  std::byte* data() override { return static_cast<std::byte*>(memory_.get()); }
  void Write(const std::string& bytes) override {
    Cuda(cudaMemcpy(data(), bytes.data(), bytes.size(), cudaMemcpyDefault));
    Cuda(cudaDeviceSynchronize());
  }
  std::string Read() override {
    std::string bytes(size_, '\0');
    Cuda(cudaMemcpy(bytes.data(), data(), size_, cudaMemcpyDefault));
    return bytes;
  }

 private:
  const std::shared_ptr<void> memory_;
  const size_t size_;
};

// One range over many physical allocations, as PyTorch's expandable segments are.
std::shared_ptr<void> MapRange(size_t size, size_t grain) {
  size = RoundUp(size, grain);
  Cuda(cudaFree(nullptr));
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  properties.allocFlags.gpuDirectRDMACapable = 1;
  CUdeviceptr start = 0;
  Cuda(DRIVER(cuMemAddressReserve)(&start, size, 0, 0, 0));
  for (size_t at = 0; at < size; at += grain) {
    CUmemGenericAllocationHandle handle = 0;
    Cuda(DRIVER(cuMemCreate)(&handle, grain, &properties, 0));
    Cuda(DRIVER(cuMemMap)(start + at, grain, 0, handle, 0));
    Cuda(DRIVER(cuMemRelease)(handle));
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Cuda(DRIVER(cuMemSetAccess)(start, size, &access, 1));
  return {std::bit_cast<void*>(start), [=](void* /*memory*/) {
            for (size_t at = 0; at < size; at += grain) DRIVER(cuMemUnmap)(start + at, grain);
            DRIVER(cuMemAddressFree)(start, size);
          }};
}

}  // namespace

void Cuda(int result) {
  if (result != 0) throw std::runtime_error(absl::StrCat("CUDA error ", result));
}

std::string WhyNoGpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? "" : "this machine has no GPU";
}

size_t FreeGpuBytes() {
  size_t free = 0;
  size_t total = 0;
  Cuda(cudaMemGetInfo(&free, &total));
  return free;
}

MemoryKind MappedKind(size_t mapping_bytes) {
  const auto allocate = [mapping_bytes](size_t size) {
    return std::make_unique<GpuBuffer>(MapRange(size, mapping_bytes), size);
  };
  return {"vmm", false, allocate, WhyNoGpu};
}

MemoryKind GpuKind(const char* name) {
  if (name == std::string("vmm")) return MappedKind(2 * kMiB);
  const auto allocate = [kind = std::string(name)](size_t size) {
    void* memory = nullptr;
    Cuda(kind == "pool"      ? cudaMallocAsync(&memory, size, nullptr)
         : kind == "managed" ? cudaMallocManaged(&memory, size, cudaMemAttachGlobal)
                             : cudaMalloc(&memory, size));
    return std::make_unique<GpuBuffer>(std::shared_ptr<void>(memory, cudaFree), size);
  };
  return {name, false, allocate, WhyNoGpu};
}

std::vector<MemoryKind> GpuKinds() {
  return {GpuKind("cudaMalloc"), GpuKind("vmm"), GpuKind("pool"), GpuKind("managed")};
}

}  // namespace ckptd::test
