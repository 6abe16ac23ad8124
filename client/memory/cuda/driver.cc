#include "client/memory/cuda/driver.h"

#include <dlfcn.h>

#include <bit>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/memory/memory.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

absl::StatusOr<Driver> Bind(void* library) {
  Driver driver;
  const char* missing = nullptr;
  const auto bind = [&]<typename Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) missing = symbol;
  };
// In two steps, so that the symbol has the version suffix that cuda.h gives the name.
#define CKPTD_SYMBOL(name) #name
#define CKPTD_BIND(name) bind(driver.name, CKPTD_SYMBOL(name));
  CKPTD_CUDA_FUNCTIONS(CKPTD_BIND)
#undef CKPTD_BIND
#undef CKPTD_SYMBOL
  if (missing == nullptr) return driver;
  return Error(Code::kInternal, "the CUDA driver is too old: it lacks ", missing);
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Find() {
  void* library = LoadedCudaDriver();
  if (library == nullptr) return nullptr;
  static const auto* driver = new absl::StatusOr<Driver>(Bind(library));
  if (!driver->ok()) return driver->status();
  return &**driver;
}

absl::StatusOr<const Driver*> Driver::Start() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    return absl::UnavailableError("there is no CUDA driver");
  }
  ASSIGN_OR_RETURN(const Driver* cu, Find());
  const absl::Status started = cu->Check(cu->cuInit(0), "start");
  if (!started.ok()) return absl::UnavailableError(started.message());
  return cu;
}

absl::Status Driver::Check(CUresult result, absl::string_view doing) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return Error(Code::kInternal, "CUDA cannot ", doing, ": ", text != nullptr ? text : "error", " (",
               result, ")");
}

CurrentContext::CurrentContext(const Gpu& gpu)
    : cu_(gpu.cu), pushed_(cu_.cuCtxPushCurrent(gpu.context) == CUDA_SUCCESS) {
  cu_.cuThreadExchangeStreamCaptureMode(&mode_);
}

CurrentContext::~CurrentContext() {
  cu_.cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) cu_.cuCtxPopCurrent(&popped);
}

absl::StatusOr<CudaOwned<void*>> PinHostMemory(const Gpu& gpu, std::span<std::byte> bytes) {
  void* start = bytes.data();
  const CUresult result = gpu.cu.cuMemHostRegister(
      start, bytes.size(), CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE);
  if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) return nullptr;
  RETURN_IF_ERROR(gpu.cu.Check(result, "pin " + FormatBytes(bytes.size())));
  return Own(gpu, start, gpu.cu.cuMemHostUnregister);
}

absl::StatusOr<CudaOwned<CUstream>> NewUrgentStream(const Gpu& gpu) {
  constexpr int kPriority = -100;
  CUstream stream = nullptr;
  RETURN_IF_ERROR(
      gpu.cu.Check(gpu.cu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, kPriority),
                   "make a stream"));
  return Own(gpu, stream, gpu.cu.cuStreamDestroy);
}

absl::StatusOr<CudaOwned<std::byte*>> AllocateSlot(const Gpu& gpu) {
  constexpr uint64_t kLeftFree = 128 * kMiB;
  size_t free = 0;
  size_t total = 0;
  CUdeviceptr memory = 0;
  if (gpu.cu.cuMemGetInfo(&free, &total) != CUDA_SUCCESS || free < kLeftFree + kSlotBytes ||
      gpu.cu.cuMemAlloc(&memory, kSlotBytes) != CUDA_SUCCESS) {
    return absl::ResourceExhaustedError("the GPU has no room for a buffer of encoded blocks");
  }
  return CudaOwned<std::byte*>(std::bit_cast<std::byte*>(memory), [gpu](std::byte* owned) {
    const CurrentContext current(gpu);
    gpu.cu.cuMemFree(AsDevice(owned));
  });
}

absl::StatusOr<std::unique_ptr<PinnedBuffer>> PinnedBuffer::Allocate(const Gpu& gpu, size_t bytes) {
  ASSIGN_OR_RETURN(Pages pages, Pages::Allocate(bytes));
  std::unique_ptr<PinnedBuffer> buffer(new PinnedBuffer(std::move(pages)));
  void* start = buffer->bytes().data();
  ASSIGN_OR_RETURN(buffer->pin_, PinHostMemory(gpu, buffer->bytes()));
  RETURN_IF_ERROR(gpu.cu.Check(gpu.cu.cuMemHostGetDevicePointer(&buffer->device_, start, 0),
                               "map a pinned buffer"));
  return buffer;
}

}  // namespace ckptd::client
