// GPU memory of every kind: from cudaMalloc, VMM mappings, pools, and managed.

#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/memory/cuda/cuda_differences.h"
#include "client/memory/cuda/cuda_queue.h"
#include "client/memory/cuda/direct_storage.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/kernel_outputs.h"
#include "client/memory/cuda/launcher.h"
#include "client/memory/cuda/spare_memory.h"
#include "client/memory/cuda/stream_event.h"
#include "client/memory/memory.h"
#include "client/memory/nvml.h"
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
  const std::byte* mapping = nullptr;
  size_t mapping_bytes = 0;
};

// All zeroes for an address that the driver does not know.
PointerFacts Examine(const Driver& cu, const std::byte* address) {
  PointerFacts facts;
  std::array attributes = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_CONTEXT,
      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
      CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
  std::array<void*, attributes.size()> values = {
      &facts.type,         static_cast<void*>(&facts.context), &facts.ordinal,
      &facts.managed,      static_cast<void*>(&facts.pool),    static_cast<void*>(&facts.mapping),
      &facts.mapping_bytes};
  cu.cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(), AsDevice(address));
  return facts;
}

// The kernel writes its digests straight into host memory.
class CudaHashing final : public Hashing {
 public:
  CudaHashing(std::shared_ptr<KernelOutputs::Output> output, uint64_t blocks)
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
  const std::shared_ptr<KernelOutputs::Output> output_;
  const uint64_t blocks_;
  bool ready_ = false;
};

// Either pinned host memory, or the GPU's own.
class CudaSnapshot final : public Snapshot {
 public:
  explicit CudaSnapshot(std::shared_ptr<KernelOutputs::Output> pinned)
      : output_(std::move(pinned)), data_(output_->buffer->bytes().data()) {}
  CudaSnapshot(SpareMemory& lender, std::byte* data) : data_(data), lender_(&lender) {}
  ~CudaSnapshot() override {
    if (lender_ != nullptr) lender_->GiveBack(data_, written() ? &*written() : nullptr);
  }

  std::byte* data() const override { return data_; }
  absl::StatusOr<bool> Await(absl::Duration limit) override { return written()->Await(limit); }

  CUdeviceptr on_device() const {
    return lender_ != nullptr ? AsDevice(data_) : output_->buffer->OnDevice(data_);
  }
  std::optional<StreamEvent>& written() const { return output_->written; }

 private:
  const std::shared_ptr<KernelOutputs::Output> output_ = std::make_shared<KernelOutputs::Output>();
  std::byte* const data_;
  SpareMemory* const lender_ = nullptr;
};

class CudaMemory final : public Memory {
 public:
  CudaMemory(const Gpu& gpu, CUdevice device, std::unique_ptr<Launcher> launcher)
      : gpu_(gpu), device_(device), launcher_(std::move(launcher)) {}

  bool on_host() const override { return false; }

  absl::StatusOr<std::unique_ptr<Hashing>> StartHashing(std::vector<Span> spans,
                                                        void* stream) override {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(CUstream ordered, OwnStream(stream));
    const uint64_t blocks = CountBlocks(spans);
    ASSIGN_OR_RETURN(std::shared_ptr<KernelOutputs::Output> output,
                     digests_.Borrow(blocks * sizeof(Digest)));
    const PinnedBuffer& buffer = *output->buffer;
    const absl::Status launched =
        launcher_->Hash(spans, buffer.OnDevice(buffer.bytes().data()), ordered);
    ASSIGN_OR_RETURN(StreamEvent mark, StreamEvent::Record(gpu_, ordered));
    output->written.emplace(std::move(mark));
    RETURN_IF_ERROR(launched);
    return std::make_unique<CudaHashing>(std::move(output), blocks);
  }

  absl::StatusOr<std::unique_ptr<Snapshot>> StartCopying(std::span<const Span> spans,
                                                         CopyPlace place, void* stream) override {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(CUstream ordered, OwnStream(stream));
    const std::vector<uint64_t> offsets = SnapshotOffsets(spans);
    std::unique_ptr<CudaSnapshot> snapshot;
    if (place == CopyPlace::kHost) {
      ASSIGN_OR_RETURN(auto pinned, host_copies_.Borrow(offsets.back()));
      snapshot = std::make_unique<CudaSnapshot>(std::move(pinned));
    } else {
      ASSIGN_OR_RETURN(std::byte* const memory, BorrowOn(ordered, offsets.back(), place));
      snapshot = std::make_unique<CudaSnapshot>(spare_, memory);
    }
    const absl::Status launched = launcher_->Gather(spans, offsets, snapshot->on_device(), ordered);
    ASSIGN_OR_RETURN(StreamEvent mark, StreamEvent::Record(gpu_, ordered));
    snapshot->written().emplace(std::move(mark));
    RETURN_IF_ERROR(launched);
    return snapshot;
  }

  uint64_t Spare(std::optional<uint64_t> headroom) override { return spare_.Available(headroom); }

  absl::StatusOr<std::shared_ptr<std::byte>> BorrowSpare(uint64_t bytes, CopyPlace place) override {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(const CudaOwned<CUstream> stream, NewUrgentStream(gpu_));
    ASSIGN_OR_RETURN(std::byte* const memory, BorrowOn(stream.get(), bytes, place));
    const auto room = std::make_shared<CudaSnapshot>(spare_, memory);
    ASSIGN_OR_RETURN(StreamEvent made, StreamEvent::Record(gpu_, stream.get()));
    RETURN_IF_ERROR(
        room->written().emplace(std::move(made)).Await(absl::InfiniteDuration()).status());
    return std::shared_ptr<std::byte>(room, memory);
  }

  absl::Status AwaitStream(void* stream, absl::Duration limit) override {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(CUstream ordered, OwnStream(stream));
    ASSIGN_OR_RETURN(const StreamEvent mark, StreamEvent::Record(gpu_, ordered));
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
    return NewCudaQueue(gpu_, *launcher_, codec_, !ordered && can_flush);
  }
  DifferenceCoder& differences() override { return *differences_; }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    const CurrentContext current(gpu_);
    return PinHostMemory(gpu_, host);
  }

  absl::Status CheckFileAccess(bool natively) override {
    return CheckDirectStorage(gpu_, natively);
  }
  absl::StatusOr<std::unique_ptr<DeviceFile>> OpenFile(Fd fd) override {
    return OpenDirectStorage(gpu_, std::move(fd));
  }

  std::string BusAddress() override {
    std::array<char, 32> address{};
    gpu_.cu.cuDeviceGetPCIBusId(address.data(), address.size() - 1, device_);
    return address.data();
  }

  NicAccess nic_access() override {
    return {.dma_buf = Attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
            .peermem = access("/sys/module/nvidia_peermem/version", F_OK) == 0};
  }

  // Each registration takes its length of BAR1, which NCCL needs too.
  uint64_t RegistrationBudget() override {
    std::call_once(bar1_read_, [this] { bar1_ = Bar1Of(BusAddress()); });
    return bar1_ ? bar1_->free / 2 : 8 * kGiB;
  }

  // VMM memory has neither a context nor a pool.
  bool JoinsNeighbours(std::span<std::byte> bytes) override {
    const PointerFacts facts = Examine(gpu_.cu, bytes.data());
    return facts.context == nullptr && facts.pool == nullptr && facts.managed == 0;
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
    const CurrentContext current(gpu_);
    // A pool is made of mappings of 32 MiB, and the driver exports one only from its start.
    const PointerFacts facts = Examine(gpu_.cu, bytes.data());
    const uint64_t lead = facts.pool == nullptr ? 0 : bytes.data() - facts.mapping;
    const std::span<std::byte> pages = WholePages({bytes.data() - lead, lead + bytes.size()});
    int fd = -1;
    RETURN_IF_ERROR(gpu_.cu.Check(
        gpu_.cu.cuMemGetHandleForAddressRange(&fd, AsDevice(pages.data()), pages.size(),
                                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
        "export the memory as a dma-buf"));
    return DmaBuf{.fd = Fd(fd), .offset = static_cast<uint64_t>(bytes.data() - pages.data())};
  }

  absl::Status CheckPinnable(std::span<std::byte> bytes, bool /*writable*/) override {
    if (!nic_access().peermem) return absl::UnavailableError("nvidia-peermem is not loaded");
    if (Examine(gpu_.cu, bytes.data()).pool != nullptr) {
      return absl::UnavailableError("nvidia-peermem cannot take the memory of a CUDA pool");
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

  absl::StatusOr<std::byte*> BorrowOn(CUstream stream, uint64_t bytes, CopyPlace place) {
    return place == CopyPlace::kGpu ? spare_.Borrow(bytes, stream) : spare_.BorrowPlain(bytes);
  }

  absl::Status CheckNotManaged(std::span<std::byte> bytes) const {
    if (Examine(gpu_.cu, bytes.data()).managed == 0) return absl::OkStatus();
    return absl::UnavailableError("managed memory moves, so a NIC cannot be given it");
  }

  // Just the byte, if the driver does not say.
  std::span<std::byte> AllocationOf(std::byte* address) const {
    const CurrentContext current(gpu_);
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

  const Gpu gpu_;
  const CUdevice device_;
  const std::unique_ptr<Launcher> launcher_;
  CodecStreams codec_{gpu_, *launcher_};
  const std::unique_ptr<DifferenceCoder> differences_ = NewCudaDifferenceCoder(gpu_, *launcher_);
  KernelOutputs digests_{gpu_};
  KernelOutputs host_copies_{gpu_};
  SpareMemory spare_{gpu_, device_};
  std::once_flag bar1_read_;
  std::optional<Bar1> bar1_;
};

class CudaFinder final : public DeviceFinder {
 public:
  ~CudaFinder() override {
    memories_.clear();
    for (const auto& [device, context] : primaries_) cu_->cuDevicePrimaryCtxRelease(device);
  }

  absl::StatusOr<Mapping> Find(const std::byte* address) override {
    if (cu_ == nullptr) {
      ASSIGN_OR_RETURN(cu_, Driver::Find());
      if (cu_ == nullptr) return Mapping();
    }
    const PointerFacts facts = Examine(*cu_, address);
    if (facts.type != CU_MEMORYTYPE_DEVICE && facts.managed == 0) return Mapping();
    CUdevice device = 0;
    RETURN_IF_ERROR(cu_->Check(cu_->cuDeviceGet(&device, facts.ordinal), "find the memory's GPU"));
    Gpu gpu{*cu_, facts.context};
    if (gpu.context == nullptr) {
      ASSIGN_OR_RETURN(gpu.context, Primary(device));
    }
    std::unique_ptr<Memory>& memory = memories_[gpu.context];
    if (memory == nullptr) {
      const CurrentContext current(gpu);
      ASSIGN_OR_RETURN(std::unique_ptr<Launcher> launcher, Launcher::Load(gpu));
      memory = std::make_unique<CudaMemory>(gpu, device, std::move(launcher));
    }
    return Mapping{memory.get(), {facts.mapping, facts.managed == 0 ? facts.mapping_bytes : 0}};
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
