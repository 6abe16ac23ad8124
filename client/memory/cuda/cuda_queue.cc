#include "client/memory/cuda/cuda_queue.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// For digests, or for forms.
constexpr uint64_t kResultBytes = kMaxMeasuredBlocks * sizeof(BlockForm);
static_assert(kResultBytes >= kMaxBlocksPerSlot * sizeof(Digest));
// A call of the driver costs about as much as copying this, so a kernel takes many such at once.
constexpr uint64_t kSmallCopy = 128 * kKiB;
constexpr size_t kFewCopies = 4;

class CudaQueue final : public Queue {
 public:
  CudaQueue(const Gpu& gpu, const Launcher& launcher, CodecStreams& codec, bool flush,
            CudaOwned<CUstream> stream, std::unique_ptr<PinnedBuffer> results)
      : gpu_(gpu),
        launcher_(launcher),
        codec_(codec),
        flush_(flush),
        results_(std::move(results)),
        stream_(std::move(stream)) {}

  absl::StatusOr<std::span<std::byte>> Buffer() override {
    if (buffer_ == nullptr) {
      const CurrentContext current(gpu_);
      ASSIGN_OR_RETURN(buffer_, PinnedBuffer::Allocate(gpu_, kSlotBytes));
    }
    return buffer_->bytes();
  }

  absl::StatusOr<std::span<std::byte>> OwnBuffer() override {
    if (own_buffer_ == nullptr) {
      const CurrentContext current(gpu_);
      ASSIGN_OR_RETURN(own_buffer_, AllocateSlot(gpu_));
    }
    return std::span(own_buffer_.get(), kSlotBytes);
  }

  absl::StatusOr<std::vector<BlockForm>> Measure(std::span<const Span> spans) override {
    const uint64_t blocks = CountBlocks(spans);
    if (blocks > kMaxMeasuredBlocks) return absl::InternalError("too many blocks to measure");
    const CurrentContext current(gpu_);
    RETURN_IF_ERROR(
        launcher_.Measure(spans, results_->OnDevice(results_->bytes().data()), stream_.get()));
    RETURN_IF_ERROR(Wait());
    const auto* first = reinterpret_cast<const BlockForm*>(results_->bytes().data());
    return std::vector<BlockForm>(first, first + blocks);
  }

  absl::Status Encode(std::span<const PlacedBlock> blocks, std::byte* stored) override {
    return Code(CodecDirection::kEncode, blocks, stored);
  }
  absl::Status Decode(const std::byte* stored, std::span<const PlacedBlock> blocks) override {
    return Code(CodecDirection::kDecode, blocks, stored);
  }

  absl::Status CopyOut(const Span& from, std::byte* to) override { return Copy(from, to, true); }
  absl::Status CopyIn(const std::byte* from, const Span& to) override {
    return Copy(to, from, false);
  }

  absl::Status Start() override {
    const CurrentContext current(gpu_);
    return StartSmallCopies();
  }

  absl::Status Wait() override {
    const CurrentContext current(gpu_);
    absl::Status status = StartSmallCopies();
    status.Update(
        gpu_.cu.Check(gpu_.cu.cuStreamSynchronize(stream_.get()), "copy or hash the state"));
    return status;
  }

  absl::Status StartHashing(std::span<const Span> spans) override {
    blocks_ = CountBlocks(spans);
    if (blocks_ > kMaxBlocksPerSlot) return absl::InternalError("more blocks than a slot holds");
    const CurrentContext current(gpu_);
    RETURN_IF_ERROR(StartSmallCopies());
    RETURN_IF_ERROR(FlushNicWrites());
    return launcher_.Hash(spans, results_->OnDevice(results_->bytes().data()), stream_.get());
  }

  absl::StatusOr<std::vector<Digest>> AwaitDigests() override {
    RETURN_IF_ERROR(Wait());
    const auto* first = reinterpret_cast<const Digest*>(results_->bytes().data());
    return std::vector<Digest>(first, first + blocks_);
  }

 private:
  struct Small {
    const std::byte* device;
    const std::byte* host;
    uint64_t length;
    bool out;
  };

  // A buffer as the GPU addresses it.
  struct Reached {
    CUdeviceptr address = 0;
    unsigned type = 0;
  };

  absl::Status FlushNicWrites() const {
    if (!flush_) return absl::OkStatus();
    return gpu_.cu.Check(
        gpu_.cu.cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
        "flush the NIC's writes");
  }

  absl::Status Code(CodecDirection direction, std::span<const PlacedBlock> blocks,
                    const std::byte* stored) {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(const Reached buffer, Reach(stored));
    if (buffer.type == CU_MEMORYTYPE_HOST)
      return codec_.Run(direction, blocks, buffer.address, stream_.get());
    if (direction == CodecDirection::kDecode) RETURN_IF_ERROR(FlushNicWrites());
    return launcher_.Code(direction, blocks, buffer.address, stream_.get());
  }

  absl::Status Copy(const Span& span, const std::byte* host, bool out) {
    if (!span.contiguous()) {
      const CurrentContext current(gpu_);
      ASSIGN_OR_RETURN(const Reached dense, Reach(host));
      return launcher_.Copy(span, dense.address, out, stream_.get());
    }
    const Small copy{span.bytes().data(), host, span.length, out};
    if (span.length < kSmallCopy && AsDevice(out ? host : copy.device) % 16 == 0) {
      small_.push_back(copy);
      return absl::OkStatus();
    }
    const CurrentContext current(gpu_);
    return ByEngine(copy);
  }

  absl::Status ByEngine(const Small& copy) const {
    return gpu_.cu.Check(gpu_.cu.cuMemcpyAsync(AsDevice(copy.out ? copy.host : copy.device),
                                               AsDevice(copy.out ? copy.device : copy.host),
                                               copy.length, stream_.get()),
                         "copy the state");
  }

  absl::Status StartSmallCopies() {
    const std::vector<Small> small = std::exchange(small_, {});
    if (small.size() <= kFewCopies) {
      for (const Small& copy : small) RETURN_IF_ERROR(ByEngine(copy));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const Reached first, Reach(small[0].host));
    std::vector<Launcher::Contiguous> copies;
    copies.reserve(small.size());
    for (const Small& copy : small) {
      const CUdeviceptr host = first.address + (copy.host - small[0].host);
      const CUdeviceptr device = AsDevice(copy.device);
      copies.push_back({copy.out ? device : host, copy.out ? host : device, copy.length});
    }
    return launcher_.Copy(copies, stream_.get());
  }

  absl::StatusOr<Reached> Reach(const std::byte* buffer) const {
    Reached reached;
    std::array attributes = {CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
    std::array<void*, attributes.size()> values = {&reached.address, &reached.type};
    gpu_.cu.cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                   AsDevice(buffer));
    if (reached.address == 0) return absl::InternalError("the GPU cannot reach a pinned buffer");
    return reached;
  }

  const Gpu gpu_;
  const Launcher& launcher_;
  CodecStreams& codec_;
  const bool flush_;
  const std::unique_ptr<PinnedBuffer> results_;
  std::unique_ptr<PinnedBuffer> buffer_;
  CudaOwned<std::byte*> own_buffer_;
  const CudaOwned<CUstream> stream_;
  std::vector<Small> small_;  // Not started yet.
  uint64_t blocks_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> NewCudaQueue(const Gpu& gpu, const Launcher& launcher,
                                                    CodecStreams& codec, bool flush) {
  const CurrentContext current(gpu);
  ASSIGN_OR_RETURN(CudaOwned<CUstream> stream, NewUrgentStream(gpu));
  ASSIGN_OR_RETURN(std::unique_ptr<PinnedBuffer> results,
                   PinnedBuffer::Allocate(gpu, kResultBytes));
  return std::make_unique<CudaQueue>(gpu, launcher, codec, flush, std::move(stream),
                                     std::move(results));
}

}  // namespace ckptd::client
