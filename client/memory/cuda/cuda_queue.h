// A Queue on a CUDA stream of its own.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_CUDA_QUEUE_H_
#define CKPTD_CLIENT_MEMORY_CUDA_CUDA_QUEUE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/memory/cuda/codec_streams.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/launcher.h"
#include "client/memory/memory.h"

namespace ckptd::client {

// `flush` says that the GPU does not order a NIC's writes before later kernels by itself. The
// launcher and the codec must outlive the queue.
absl::StatusOr<std::unique_ptr<Queue>> NewCudaQueue(const Gpu& gpu, const Launcher& launcher,
                                                    CodecStreams& codec, bool flush);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_CUDA_QUEUE_H_
