// A build without the CUDA Toolkit: it refuses GPU memory, rather than crash on it.

#include <dlfcn.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "client/memory/device.h"
#include "client/memory/memory.h"

namespace ckptd::client {
namespace {

absl::Status NoSupport() {
  return absl::UnavailableError("this build has no GPU support; build it with nvcc on PATH");
}

class RefusingFinder final : public DeviceFinder {
 public:
  absl::StatusOr<Mapping> Find(const std::byte* address) override {
    // From cuda.h: CU_POINTER_ATTRIBUTE_MEMORY_TYPE and CU_MEMORYTYPE_DEVICE.
    constexpr int kMemoryType = 2;
    constexpr unsigned kDevice = 2;
    if (attribute_ == nullptr) {
      void* driver = LoadedCudaDriver();
      if (driver == nullptr) return Mapping();
      attribute_ = reinterpret_cast<GetAttribute>(dlsym(driver, "cuPointerGetAttribute"));
    }
    unsigned type = 0;
    if (attribute_(&type, kMemoryType, address) != 0 || type != kDevice) return Mapping();
    return absl::InvalidArgumentError(
        "it is in GPU memory, and libckpt was built without GPU support; build it with nvcc on "
        "PATH");
  }

 private:
  using GetAttribute = int (*)(void* value, int attribute, const void* address);
  GetAttribute attribute_ = nullptr;
};

}  // namespace

std::unique_ptr<DeviceFinder> NewCudaFinder() { return std::make_unique<RefusingFinder>(); }

bool HasCudaSupport() { return false; }

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnGpu(uint64_t /*bytes*/) { return NoSupport(); }
absl::StatusOr<std::vector<GpuFacts>> DescribeGpus() { return NoSupport(); }
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int /*ordinal*/) { return NoSupport(); }
absl::Status AwaitContext(void* /*context*/, absl::Duration /*limit*/) { return NoSupport(); }
absl::StatusOr<GpuUse> UseOfGpuOf(void* /*context*/) { return NoSupport(); }

}  // namespace ckptd::client
