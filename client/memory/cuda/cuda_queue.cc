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
      const Current current(gpu_);
      ASSIGN_OR_RETURN(buffer_, PinnedBuffer::Allocate(gpu_, kSlotBytes));
    }
    return buffer_->bytes();
  }

  absl::Status CopyOut(const Span& from, std::byte* to) override { return Copy(from, to, true); }
  absl::Status CopyIn(const std::byte* from, const Span& to) override {
    return Copy(to, from, false);
  }

  absl::Status Wait() override {
    const Current current(gpu_);
    return gpu_.cu.Check(gpu_.cu.cuStreamSynchronize(stream_.get()), "copy or hash the state");
  }

  absl::StatusOr<std::vector<Digest>> Hash(std::span<const Span> spans) override {
    const uint64_t blocks = CountBlocks(spans);
    if (blocks > kMaxBlocksPerSlot) return absl::InternalError("more blocks than a slot holds");
    const Current current(gpu_);
    if (flush_) {
      RETURN_IF_ERROR(gpu_.cu.Check(
          gpu_.cu.cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                             CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
          "flush the NIC's writes"));
    }
    const std::byte* out = digests_->bytes().data();
    RETURN_IF_ERROR(launcher_.Hash(spans, digests_->OnDevice(out), stream_.get()));
    RETURN_IF_ERROR(Wait());
    const auto* first = reinterpret_cast<const Digest*>(out);
    return std::vector<Digest>(first, first + blocks);
  }

 private:
  absl::Status Copy(const Span& span, const std::byte* host, bool out) {
    const Current current(gpu_);
    if (!span.contiguous())
      return launcher_.Copy(span, buffer_->OnDevice(host), out, stream_.get());
    const void* device = span.bytes().data();
    return gpu_.cu.Check(
        gpu_.cu.cuMemcpyAsync(AsDevice(out ? host : device), AsDevice(out ? device : host),
                              span.length, stream_.get()),
        "copy the state");
  }

  const Gpu gpu_;
  const Launcher& launcher_;
  const bool flush_;
  const std::unique_ptr<PinnedBuffer> digests_;
  std::unique_ptr<PinnedBuffer> buffer_;
  const CudaOwned<CUstream> stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> NewCudaQueue(const Gpu& gpu, const Launcher& launcher,
                                                    bool flush) {
  // The highest priority there is: its kernels are tiny, and a link waits for each.
  constexpr int kPriority = -100;
  const Current current(gpu);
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
