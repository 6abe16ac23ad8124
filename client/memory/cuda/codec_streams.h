// Encoding into host memory, and decoding from it.
//
// A kernel works on a buffer on the GPU, and a copy engine moves that over PCIe, so the job's own
// kernels do not wait for the link. All queues share a few such buffers, since the job may have
// filled the GPU. Each has a stream, whose order keeps its users apart.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_CODEC_STREAMS_H_
#define CKPTD_CLIENT_MEMORY_CUDA_CODEC_STREAMS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/launcher.h"
#include "common/codec/block_format.h"

namespace ckptd::client {

// The context must be current in every call. Thread-safe.
class CodecStreams {
 public:
  CodecStreams(const Gpu& gpu, const Launcher& launcher) : gpu_(gpu), launcher_(launcher) {}

  // `stored` is pinned host memory, as the GPU addresses it. Later work on `stream` comes after
  // this.
  absl::Status Run(CodecDirection direction, std::span<const PlacedBlock> blocks,
                   CUdeviceptr stored, CUstream stream);

 private:
  struct Buffer {
    absl::Mutex mutex;
    CudaOwned<CUstream> stream ABSL_GUARDED_BY(mutex);
    CudaOwned<std::byte*> memory ABSL_GUARDED_BY(mutex);
  };

  const Gpu gpu_;
  const Launcher& launcher_;
  std::array<Buffer, 8> buffers_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_CODEC_STREAMS_H_
