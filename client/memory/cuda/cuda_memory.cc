// GPU memory of every kind: from cudaMalloc, VMM mappings, pools, and managed.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/memory/cuda/cuda_queue.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/launcher.h"
#include "client/memory/memory.h"
#include "common/clock.h"
#include "common/digest.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

struct PointerFacts {
  unsigned type = 0;
  CUcontext context = nullptr;  // Null for VMM and pool memory.
  int ordinal = 0;
  unsigned managed = 0;
  CUmemoryPool pool = nullptr;
  CUdeviceptr mapping = 0;
};

// All zeroes for an address that the driver does not know.
PointerFacts Examine(const Driver& cu, const std::byte* address) {
  PointerFacts facts;
  std::array attributes = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_CONTEXT,
      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR};
  std::array<void*, attributes.size()> values = {
      &facts.type,    static_cast<void*>(&facts.context), &facts.ordinal,
      &facts.managed, static_cast<void*>(&facts.pool),    &facts.mapping};
  cu.cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(), AsDevice(address));
  return facts;
}

// A point in a stream.
class Mark {
 public:
  static absl::StatusOr<Mark> Record(const Gpu& gpu, CUstream stream) {
    CUevent event = nullptr;
    RETURN_IF_ERROR(
        gpu.cu.Check(gpu.cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event"));
    Mark mark(gpu, Own(gpu, event, gpu.cu.cuEventDestroy));
    RETURN_IF_ERROR(gpu.cu.Check(gpu.cu.cuEventRecord(event, stream), "use the stream"));
    return mark;
  }

  // Whether the stream got there in time. The driver has no wait with a limit.
  absl::StatusOr<bool> Await(absl::Duration limit) const {
    const absl::Time deadline = SteadyNow() + limit;
    const Current current(gpu_);
    CUresult result = CUDA_SUCCESS;
    while ((result = gpu_.cu.cuEventQuery(event_.get())) == CUDA_ERROR_NOT_READY) {
      if (SteadyNow() >= deadline) return false;
      absl::SleepFor(absl::Microseconds(100));
    }
    RETURN_IF_ERROR(gpu_.cu.Check(result, "finish the stream's work"));
    return true;
  }

 private:
  Mark(const Gpu& gpu, CudaOwned<CUevent> event) : gpu_(gpu), event_(std::move(event)) {}

  Gpu gpu_;
  CudaOwned<CUevent> event_;
};

// The kernel writes its digests straight into host memory.
struct HashOutput {
  std::unique_ptr<PinnedBuffer> buffer;
  std::optional<Mark> written;
};

class CudaHashing final : public Hashing {
 public:
  CudaHashing(std::shared_ptr<HashOutput> output, uint64_t blocks)
      : output_(std::move(output)), blocks_(blocks) {}

  absl::StatusOr<std::span<const Digest>> Await(uint64_t /*blocks*/,
                                                absl::Duration limit) override {
    if (!ready_ && output_->written) {
      ASSIGN_OR_RETURN(ready_, output_->written->Await(limit));
    }
    return std::span(reinterpret_cast<const Digest*>(output_->buffer->bytes().data()),
                     ready_ ? blocks_ : 0);
  }

 private:
  const std::shared_ptr<HashOutput> output_;
  const uint64_t blocks_;
  bool ready_ = false;
};

class CudaMemory final : public Memory {
 public:
  CudaMemory(const Gpu& gpu, CUdevice device, std::unique_ptr<Launcher> launcher)
      : gpu_(gpu), device_(device), launcher_(std::move(launcher)) {}

  bool on_host() const override { return false; }

  absl::StatusOr<std::unique_ptr<Hashing>> StartHashing(std::vector<Span> spans,
                                                        void* stream) override {
    const Current current(gpu_);
    ASSIGN_OR_RETURN(CUstream ordered, OwnStream(stream));
    const uint64_t blocks = CountBlocks(spans);
    ASSIGN_OR_RETURN(std::shared_ptr<HashOutput> output, Output(blocks * sizeof(Digest)));
    const PinnedBuffer& buffer = *output->buffer;
    const absl::Status launched =
        launcher_->Hash(spans, buffer.OnDevice(buffer.bytes().data()), ordered);
    ASSIGN_OR_RETURN(Mark mark, Mark::Record(gpu_, ordered));
    output->written.emplace(std::move(mark));
    RETURN_IF_ERROR(launched);
    return std::make_unique<CudaHashing>(std::move(output), blocks);
  }

  absl::Status AwaitStream(void* stream, absl::Duration limit) override {
    const Current current(gpu_);
    ASSIGN_OR_RETURN(CUstream ordered, OwnStream(stream));
    ASSIGN_OR_RETURN(const Mark mark, Mark::Record(gpu_, ordered));
    ASSIGN_OR_RETURN(const bool reached, mark.Await(limit));
    if (reached) return absl::OkStatus();
    return Error(Code::kAborted, "the work on the CUDA stream did not finish within ",
                 absl::FormatDuration(limit));
  }

  absl::StatusOr<std::unique_ptr<Queue>> NewQueue() override {
    const bool ordered = Attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    const bool can_flush = (Attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
    return NewCudaQueue(gpu_, *launcher_, !ordered && can_flush);
  }

  // On VMM memory the driver reports one mapping at a time, so both ends are asked about.
  std::span<std::byte> Enclose(std::span<std::byte> bytes) override {
    return {AllocationOf(&bytes.front()).data(),
            std::to_address(AllocationOf(&bytes.back()).end())};
  }

  absl::StatusOr<DmaBuf> Export(std::span<std::byte> bytes) override {
    if (Attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0) {
      return absl::UnavailableError(
          "the GPU's driver has no dma-buf; it needs the open kernel module");
    }
    RETURN_IF_ERROR(CheckNotManaged(bytes));
    const Current current(gpu_);
    // A pool is made of mappings of 32 MiB, and the driver exports one only from its start.
    const PointerFacts facts = Examine(gpu_.cu, bytes.data());
    const uint64_t lead = facts.pool == nullptr ? 0 : AsDevice(bytes.data()) - facts.mapping;
    const std::span<std::byte> pages = WholePages({bytes.data() - lead, lead + bytes.size()});
    int fd = -1;
    RETURN_IF_ERROR(gpu_.cu.Check(
        gpu_.cu.cuMemGetHandleForAddressRange(&fd, AsDevice(pages.data()), pages.size(),
                                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
        "export the memory as a dma-buf"));
    return DmaBuf{.fd = Fd(fd), .offset = static_cast<uint64_t>(bytes.data() - pages.data())};
  }

  absl::Status CheckPinnable(std::span<std::byte> bytes, bool /*writable*/) override {
    if (access("/sys/module/nvidia_peermem/version", F_OK) != 0) {
      return absl::UnavailableError("nvidia-peermem is not loaded");
    }
    if (AllocationOf(&bytes.front()).data() != AllocationOf(&bytes.back()).data()) {
      return absl::UnavailableError("nvidia-peermem cannot span several mappings");
    }
    return CheckNotManaged(bytes);
  }

 private:
  int Attribute(CUdevice_attribute attribute) const {
    int value = 0;
    gpu_.cu.cuDeviceGetAttribute(&value, attribute, device_);
    return value;
  }

  absl::Status CheckNotManaged(std::span<std::byte> bytes) const {
    if (Examine(gpu_.cu, bytes.data()).managed == 0) return absl::OkStatus();
    return absl::UnavailableError("managed memory moves, so a NIC cannot be given it");
  }

  // Just the byte, if the driver does not say.
  std::span<std::byte> AllocationOf(std::byte* address) const {
    const Current current(gpu_);
    CUdeviceptr base = 0;
    size_t size = 0;
    if (gpu_.cu.cuMemGetAddressRange(&base, &size, AsDevice(address)) != CUDA_SUCCESS) {
      return {address, 1};
    }
    return {address - (AsDevice(address) - base), size};
  }

  // The caller's stream if it is this context's, else the legacy default stream.
  absl::StatusOr<CUstream> OwnStream(void* given) const {
    auto* stream = static_cast<CUstream>(given);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RETURN_IF_ERROR(gpu_.cu.Check(gpu_.cu.cuStreamIsCapturing(stream, &capture), "use the stream"));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      return absl::InvalidArgumentError("the stream is being captured into a CUDA graph");
    }
    CUcontext context = nullptr;
    RETURN_IF_ERROR(gpu_.cu.Check(gpu_.cu.cuStreamGetCtx(stream, &context), "use the stream"));
    return context == gpu_.context ? stream : nullptr;
  }

  // Outputs are kept, since unpinning waits for the whole GPU. One whose save was given up may
  // still have a kernel on its way.
  absl::StatusOr<std::shared_ptr<HashOutput>> Output(uint64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    for (const std::shared_ptr<HashOutput>& output : outputs_) {
      if (output.use_count() == 1 && output->buffer->bytes().size() >= bytes && output->written &&
          output->written->Await(absl::ZeroDuration()).value_or(false)) {
        return output;
      }
    }
    auto output = std::make_shared<HashOutput>();
    ASSIGN_OR_RETURN(output->buffer,
                     PinnedBuffer::Allocate(gpu_, std::bit_ceil(std::max(bytes, kBlockBytes))));
    return outputs_.emplace_back(std::move(output));
  }

  const Gpu gpu_;
  const CUdevice device_;
  const std::unique_ptr<Launcher> launcher_;
  absl::Mutex mutex_;
  std::vector<std::shared_ptr<HashOutput>> outputs_ ABSL_GUARDED_BY(mutex_);
};

class CudaFinder final : public DeviceFinder {
 public:
  ~CudaFinder() override {
    memories_.clear();
    for (const auto& [device, context] : primaries_) cu_->cuDevicePrimaryCtxRelease(device);
  }

  absl::StatusOr<Memory*> Find(const std::byte* address) override {
    if (cu_ == nullptr) {
      ASSIGN_OR_RETURN(cu_, Driver::Find());
      if (cu_ == nullptr) return nullptr;
    }
    const PointerFacts facts = Examine(*cu_, address);
    if (facts.type != CU_MEMORYTYPE_DEVICE && facts.managed == 0) return nullptr;
    CUdevice device = 0;
    RETURN_IF_ERROR(cu_->Check(cu_->cuDeviceGet(&device, facts.ordinal), "find the memory's GPU"));
    Gpu gpu{*cu_, facts.context};
    if (gpu.context == nullptr) {
      ASSIGN_OR_RETURN(gpu.context, Primary(device));
    }
    std::unique_ptr<Memory>& memory = memories_[gpu.context];
    if (memory == nullptr) {
      const Current current(gpu);
      ASSIGN_OR_RETURN(std::unique_ptr<Launcher> launcher, Launcher::Load(gpu));
      memory = std::make_unique<CudaMemory>(gpu, device, std::move(launcher));
    }
    return memory.get();
  }

 private:
  absl::StatusOr<CUcontext> Primary(CUdevice device) {
    if (!primaries_.contains(device)) {
      CUcontext context = nullptr;
      RETURN_IF_ERROR(cu_->Check(cu_->cuDevicePrimaryCtxRetain(&context, device), "open the GPU"));
      primaries_[device] = context;
    }
    return primaries_[device];
  }

  const Driver* cu_ = nullptr;
  std::map<CUdevice, CUcontext> primaries_;
  std::map<CUcontext, std::unique_ptr<Memory>> memories_;
};

}  // namespace

std::unique_ptr<DeviceFinder> NewCudaFinder() { return std::make_unique<CudaFinder>(); }

bool HasCudaSupport() { return true; }

}  // namespace ckptd::client
