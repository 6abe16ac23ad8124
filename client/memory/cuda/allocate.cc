// GPU memory for a program that has no CUDA of its own.

#include <dlfcn.h>

#include <bit>
#include <memory>

#include "client/memory/cuda/driver.h"
#include "client/memory/memory.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnGpu(uint64_t bytes) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    return absl::UnavailableError("there is no CUDA driver");
  }
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Find());
  CUdevice device = 0;
  absl::Status found = cu->Check(cu->cuInit(0), "start");
  if (found.ok()) found = cu->Check(cu->cuDeviceGet(&device, 0), "find a GPU");
  if (!found.ok()) return absl::UnavailableError(found.message());

  Gpu gpu{*cu, nullptr};
  RETURN_IF_ERROR(cu->Check(cu->cuDevicePrimaryCtxRetain(&gpu.context, device), "open the GPU"));
  const Current current(gpu);
  CUdeviceptr memory = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuMemAlloc(&memory, bytes), "allocate " + FormatBytes(bytes)));
  return std::shared_ptr<std::byte>(std::bit_cast<std::byte*>(memory), [gpu](std::byte* start) {
    const Current again(gpu);
    gpu.cu.cuMemFree(AsDevice(start));
  });
}

}  // namespace ckptd::client
