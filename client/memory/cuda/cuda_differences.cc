#include "client/memory/cuda/cuda_differences.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "client/memory/cuda/kernel_outputs.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// A larger room is for one occasion, and does not stay pinned.
constexpr uint64_t kLargestKeptRoom = 384 * kMiB;

class CudaDifferenceCoder final : public DifferenceCoder {
 public:
  CudaDifferenceCoder(const Gpu& gpu, const Launcher& launcher) : gpu_(gpu), launcher_(launcher) {}

  absl::StatusOr<std::shared_ptr<std::byte>> BorrowRoom(uint64_t bytes) override {
    const CurrentContext current(gpu_);
    if (bytes > kLargestKeptRoom) {
      auto made = PinnedBuffer::Allocate(gpu_, bytes);
      if (!made.ok()) return absl::ResourceExhaustedError(made.status().message());
      const std::shared_ptr<PinnedBuffer> buffer = *std::move(made);
      return std::shared_ptr<std::byte>(buffer, buffer->bytes().data());
    }
    // The next step's differences may be a little larger.
    ASSIGN_OR_RETURN(const auto room,
                     rooms_.Borrow(RoundUp(bytes, std::bit_floor(bytes / 16 + 1))));
    return std::shared_ptr<std::byte>(room, room->buffer->bytes().data());
  }

  absl::StatusOr<std::vector<Digest>> Hash(std::span<const Span> spans) override {
    return Collect<Digest>(CountBlocks(spans), [&](CUdeviceptr digests, CUstream stream) {
      return launcher_.Hash(spans, digests, stream);
    });
  }

  absl::StatusOr<std::vector<RecordEntry>> Count(std::span<const SegmentPair> pairs) override {
    uint64_t blocks = 0;
    for (const SegmentPair& pair : pairs) blocks += BlockCount(pair.length);
    return Collect<RecordEntry>(blocks, [&](CUdeviceptr entries, CUstream stream) {
      return launcher_.CountChanges(pairs, entries, stream);
    });
  }

  absl::Status Encode(std::span<const SegmentPair> pairs) override {
    if (pairs.empty()) return absl::OkStatus();
    return Run([&](CUstream stream) {
      ASSIGN_OR_RETURN(const uint64_t shift, ShiftToDevice(pairs[0].stored));
      return launcher_.EncodeChanges(pairs, shift, stream);
    });
  }

  absl::Status Apply(std::span<const Patch> patches) override {
    if (patches.empty()) return absl::OkStatus();
    return Run([&](CUstream stream) {
      ASSIGN_OR_RETURN(const uint64_t shift, ShiftToDevice(patches[0].stored.data()));
      return launcher_.ApplyPatches(patches, shift, stream);
    });
  }

 private:
  // What to add to the addresses of a room, for the GPU.
  absl::StatusOr<uint64_t> ShiftToDevice(const std::byte* inside) const {
    CUdeviceptr device = 0;
    RETURN_IF_ERROR(
        gpu_.cu.Check(gpu_.cu.cuMemHostGetDevicePointer(&device, const_cast<std::byte*>(inside), 0),
                      "map a pinned buffer"));
    return device - AsDevice(inside);
  }

  template <typename Launch>
  absl::Status Run(const Launch& launch) const {
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(const CudaOwned<CUstream> stream, NewUrgentStream(gpu_));
    absl::Status status = launch(stream.get());
    status.Update(gpu_.cu.Check(gpu_.cu.cuStreamSynchronize(stream.get()), "work on differences"));
    return status;
  }

  template <typename Result, typename Launch>
  absl::StatusOr<std::vector<Result>> Collect(uint64_t count, const Launch& launch) {
    if (count == 0) return std::vector<Result>();
    const CurrentContext current(gpu_);
    ASSIGN_OR_RETURN(const auto output, results_.Borrow(count * sizeof(Result)));
    const std::byte* start = output->buffer->bytes().data();
    RETURN_IF_ERROR(
        Run([&](CUstream stream) { return launch(output->buffer->OnDevice(start), stream); }));
    const auto* first = reinterpret_cast<const Result*>(start);
    return std::vector<Result>(first, first + count);
  }

  const Gpu gpu_;
  const Launcher& launcher_;
  KernelOutputs rooms_{gpu_};
  KernelOutputs results_{gpu_};
};

}  // namespace

std::unique_ptr<DifferenceCoder> NewCudaDifferenceCoder(const Gpu& gpu, const Launcher& launcher) {
  return std::make_unique<CudaDifferenceCoder>(gpu, launcher);
}

}  // namespace ckptd::client
