#include "client/memory/cuda/cuda_queue.h"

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

constexpr uint64_t kMaxBlocksPerSlot = kSlotBytes / kBlockBytes + kMaxPiecesPerSlot;
// A call of the driver costs about as much as copying this, so a kernel takes many such at once.
constexpr uint64_t kSmallCopy = 128 * kKiB;
constexpr size_t kFewCopies = 4;

class CudaQueue final : public Queue {
 public:
  CudaQueue(const Gpu& gpu, const Launcher& launcher, bool flush, CudaOwned<CUstream> stream,
            std::unique_ptr<PinnedBuffer> digests)
      : gpu_(gpu),
        launcher_(launcher),
        flush_(flush),
        digests_(std::move(digests)),
        stream_(std::move(stream)) {}

  absl::StatusOr<std::span<std::byte>> Buffer() override {
    if (buffer_ == nullptr) {
      const CurrentContext current(gpu_);
      ASSIGN_OR_RETURN(buffer_, PinnedBuffer::Allocate(gpu_, kSlotBytes));
    }
    return buffer_->bytes();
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
    if (flush_) {
      RETURN_IF_ERROR(gpu_.cu.Check(
          gpu_.cu.cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                             CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
          "flush the NIC's writes"));
    }
    return launcher_.Hash(spans, digests_->OnDevice(digests_->bytes().data()), stream_.get());
  }

  absl::StatusOr<std::vector<Digest>> AwaitDigests() override {
    RETURN_IF_ERROR(Wait());
    const auto* first = reinterpret_cast<const Digest*>(digests_->bytes().data());
    return std::vector<Digest>(first, first + blocks_);
  }

 private:
  struct Small {
    const std::byte* device;
    const std::byte* host;
    uint64_t length;
    bool out;
  };

  absl::Status Copy(const Span& span, const std::byte* host, bool out) {
    if (!span.contiguous()) {
      const CurrentContext current(gpu_);
      ASSIGN_OR_RETURN(const CUdeviceptr dense, OnDevice(host));
      return launcher_.Copy(span, dense, out, stream_.get());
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
    ASSIGN_OR_RETURN(const CUdeviceptr first, OnDevice(small[0].host));
    std::vector<Launcher::Contiguous> copies;
    copies.reserve(small.size());
    for (const Small& copy : small) {
      const CUdeviceptr host = first + (copy.host - small[0].host);
      const CUdeviceptr device = AsDevice(copy.device);
      copies.push_back({copy.out ? device : host, copy.out ? host : device, copy.length});
    }
    return launcher_.Copy(copies, stream_.get());
  }

  absl::StatusOr<CUdeviceptr> OnDevice(const std::byte* host) const {
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(
        gpu_.cu.Check(gpu_.cu.cuMemHostGetDevicePointer(&address, const_cast<std::byte*>(host), 0),
                      "map a pinned buffer"));
    return address;
  }

  const Gpu gpu_;
  const Launcher& launcher_;
  const bool flush_;
  const std::unique_ptr<PinnedBuffer> digests_;
  std::unique_ptr<PinnedBuffer> buffer_;
  const CudaOwned<CUstream> stream_;
  std::vector<Small> small_;  // Not started yet.
  uint64_t blocks_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> NewCudaQueue(const Gpu& gpu, const Launcher& launcher,
                                                    bool flush) {
  // The highest priority there is: its kernels are tiny, and a link waits for each.
  constexpr int kPriority = -100;
  const CurrentContext current(gpu);
  CUstream stream = nullptr;
  RETURN_IF_ERROR(
      gpu.cu.Check(gpu.cu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, kPriority),
                   "make a stream"));
  CudaOwned<CUstream> owned = Own(gpu, stream, gpu.cu.cuStreamDestroy);
  ASSIGN_OR_RETURN(std::unique_ptr<PinnedBuffer> digests,
                   PinnedBuffer::Allocate(gpu, kMaxBlocksPerSlot * sizeof(Digest)));
  return std::make_unique<CudaQueue>(gpu, launcher, flush, std::move(owned), std::move(digests));
}

}  // namespace ckptd::client
