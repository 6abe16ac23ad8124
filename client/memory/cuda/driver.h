// The CUDA driver, found at run time, and owners for its handles.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_DRIVER_H_
#define CKPTD_CLIENT_MEMORY_CUDA_DRIVER_H_

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/pages.h"

namespace ckptd::client {

// clang-format off
#define CKPTD_CUDA_FUNCTIONS(X) \
  X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuDeviceGet) \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRetain) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventQuery) \
  X(cuEventRecord) X(cuFlushGPUDirectRDMAWrites) X(cuGetErrorString) \
  X(cuLaunchKernel) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
  X(cuMemGetAddressRange) X(cuMemGetHandleForAddressRange) X(cuMemGetInfo) \
  X(cuMemHostGetDevicePointer) X(cuMemHostRegister) X(cuMemHostUnregister) \
  X(cuMemPoolCreate) X(cuMemPoolDestroy) X(cuMemPoolGetAttribute) \
  X(cuMemPoolSetAttribute) X(cuMemPoolTrimTo) X(cuMemcpyAsync) \
  X(cuModuleGetFunction) X(cuModuleLoadData) X(cuModuleUnload) \
  X(cuPointerGetAttributes) X(cuStreamCreateWithPriority) X(cuStreamDestroy) \
  X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuStreamSynchronize) \
  X(cuStreamWaitEvent) X(cuThreadExchangeStreamCaptureMode) X(cuDeviceGetPCIBusId) \
  X(cuInit) X(cuMemAlloc) X(cuMemFree) \
  X(cuCtxSynchronize) X(cuDeviceGetCount) X(cuDeviceGetUuid) \
  X(cuMemAddressFree) X(cuMemAddressReserve) X(cuMemCreate) \
  X(cuMemGetAllocationGranularity) X(cuMemMap) X(cuMemRelease) \
  X(cuMemSetAccess) X(cuMemUnmap) X(cuMemcpy) X(cuMemsetD8) \
  X(cuDeviceGetName) X(cuDeviceTotalMem) X(cuDriverGetVersion) X(cuCtxGetDevice)
// clang-format on

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define CKPTD_DECLARE(name) decltype(&::name) name = nullptr;
  CKPTD_CUDA_FUNCTIONS(CKPTD_DECLARE)
#undef CKPTD_DECLARE

  // Null while the process has not loaded the driver, and so has no GPU memory.
  static absl::StatusOr<const Driver*> Find();
  // Loads and starts it. Unavailable if there is none, or no GPU.
  static absl::StatusOr<const Driver*> Start();

  absl::Status Check(CUresult result, absl::string_view doing) const;
};

// A CUDA context, with the driver that it belongs to.
struct Gpu {
  const Driver& cu;
  CUcontext context;
};

// Makes a context current on this thread for a while. It also keeps this thread's calls from
// breaking a graph capture that another thread has under way.
class CurrentContext {
 public:
  explicit CurrentContext(const Gpu& gpu);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const Driver& cu_;
  bool pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

template <typename Handle>
using CudaOwned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

template <typename Handle>
CudaOwned<Handle> Own(const Gpu& gpu, Handle handle, CUresult (*destroy)(Handle)) {
  return {handle, [gpu, destroy](Handle owned) {
            const CurrentContext current(gpu);
            destroy(owned);
          }};
}

// Lets every context's copies and kernels reach host memory. The context must be current. Null if
// another has pinned it already.
absl::StatusOr<CudaOwned<void*>> PinHostMemory(const Gpu& gpu, std::span<std::byte> bytes);

// These two need the context to be current. The stream has the highest priority there is, since the
// library's kernels are tiny, and a link waits for each.
absl::StatusOr<CudaOwned<CUstream>> NewUrgentStream(const Gpu& gpu);
// kSlotBytes of the GPU's memory. It fails rather than take the last of that.
absl::StatusOr<CudaOwned<std::byte*>> AllocateSlot(const Gpu& gpu);

// Host memory that copies and kernels can reach.
class PinnedBuffer {
 public:
  // The context must be current.
  static absl::StatusOr<std::unique_ptr<PinnedBuffer>> Allocate(const Gpu& gpu, size_t bytes);

  std::span<std::byte> bytes() const { return pages_.bytes(); }
  CUdeviceptr OnDevice(const std::byte* inside) const {
    return device_ + (inside - bytes().data());
  }

 private:
  explicit PinnedBuffer(Pages pages) : pages_(std::move(pages)) {}

  Pages pages_;
  CudaOwned<void*> pin_;
  CUdeviceptr device_ = 0;
};

inline CUdeviceptr AsDevice(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_DRIVER_H_
