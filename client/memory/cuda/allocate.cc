// GPU memory for a program that has no CUDA of its own.

#include <bit>
#include <memory>

#include "client/memory/cuda/driver.h"
#include "client/memory/memory.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnGpu(uint64_t bytes) {
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Start());
  CUdevice device = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuDeviceGet(&device, 0), "find a GPU"));
  // Never released, so that later allocations find the context that the library has loaded into.
  Gpu gpu{*cu, nullptr};
  RETURN_IF_ERROR(cu->Check(cu->cuDevicePrimaryCtxRetain(&gpu.context, device), "open the GPU"));
  const CurrentContext current(gpu);
  CUdeviceptr memory = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuMemAlloc(&memory, bytes), "allocate " + FormatBytes(bytes)));
  return std::shared_ptr<std::byte>(std::bit_cast<std::byte*>(memory), [gpu](std::byte* start) {
    const CurrentContext again(gpu);
    gpu.cu.cuMemFree(AsDevice(start));
  });
}

}  // namespace ckptd::client
