// Loading the embedded kernels into a context, and launching them on spans.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_LAUNCHER_H_
#define CKPTD_CLIENT_MEMORY_CUDA_LAUNCHER_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/kernel_args.h"
#include "client/memory/difference_coder.h"
#include "client/memory/region.h"
#include "common/digest.h"

namespace ckptd::client {

enum class CodecDirection { kEncode, kDecode };

// The context must be current in every call. Thread-safe.
class Launcher {
 public:
  struct Contiguous {
    CUdeviceptr from;
    CUdeviceptr to;
    uint64_t length;
  };

  static absl::StatusOr<std::unique_ptr<Launcher>> Load(const Gpu& gpu);

  // Writes the spans' digests, one after another.
  absl::Status Hash(std::span<const Span> spans, CUdeviceptr digests, CUstream stream) const;
  // Between a span and dense bytes, towards the latter if `gather`.
  absl::Status Copy(const Span& span, CUdeviceptr dense, bool gather, CUstream stream) const;
  // Each goes to a multiple of 16.
  absl::Status Copy(std::span<const Contiguous> copies, CUstream stream) const;
  // Copies each span to its offset from `dense`. Both are multiples of 16.
  absl::Status Gather(std::span<const Span> spans, std::span<const uint64_t> offsets,
                      CUdeviceptr dense, CUstream stream) const;
  // Writes the forms of contiguous spans' blocks, one after another.
  absl::Status Measure(std::span<const Span> spans, CUdeviceptr forms, CUstream stream) const;
  absl::Status Code(CodecDirection direction, std::span<const PlacedBlock> blocks,
                    CUdeviceptr stored, CUstream stream) const;
  // Writes the entries of the segments' blocks, one after another.
  absl::Status CountChanges(std::span<const SegmentPair> pairs, CUdeviceptr entries,
                            CUstream stream) const;
  // In these two, the GPU reaches the stored bytes at their address plus `shift`.
  absl::Status EncodeChanges(std::span<const SegmentPair> pairs, uint64_t shift,
                             CUstream stream) const;
  absl::Status ApplyPatches(std::span<const Patch> patches, uint64_t shift, CUstream stream) const;

 private:
  explicit Launcher(const Driver& cu) : cu_(cu) {}

  template <unsigned Threads = kThreadsPerGroup, typename... Arguments>
  absl::Status Launch(CUfunction kernel, uint64_t threads, CUstream stream,
                      const Arguments&... arguments) const;
  // `entries` gives the address of each pair's, in turn.
  absl::Status Compare(CUfunction kernel, std::span<const SegmentPair> pairs,
                       absl::FunctionRef<uint64_t(const SegmentPair&)> entries,
                       CUstream stream) const;
  absl::Status LaunchRows(CUfunction kernel, uint64_t longest, size_t rows, void* argument,
                          CUstream stream) const;

  const Driver& cu_;
  CudaOwned<CUmodule> module_;
  CUfunction hash_dense_ = nullptr;
  CUfunction hash_strided_ = nullptr;
  CUfunction copy_dense_ = nullptr;
  CUfunction copy_strided_ = nullptr;
  CUfunction measure_ = nullptr;
  CUfunction encode_ = nullptr;
  CUfunction decode_ = nullptr;
  CUfunction count_changes_ = nullptr;
  CUfunction encode_changes_ = nullptr;
  CUfunction apply_patches_ = nullptr;
  Secret secret_{};
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_LAUNCHER_H_
