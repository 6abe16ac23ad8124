// Differences of a GPU's bytes. Its kernels read and write the stored segments in pinned host
// memory.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_CUDA_DIFFERENCES_H_
#define CKPTD_CLIENT_MEMORY_CUDA_CUDA_DIFFERENCES_H_

#include <memory>

#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/launcher.h"
#include "client/memory/difference_coder.h"

namespace ckptd::client {

std::unique_ptr<DifferenceCoder> NewCudaDifferenceCoder(const Gpu& gpu, const Launcher& launcher);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_CUDA_DIFFERENCES_H_
