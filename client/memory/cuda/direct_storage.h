// GPUDirect Storage, through a libcufile that is loaded when it is first needed.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_DIRECT_STORAGE_H_
#define CKPTD_CLIENT_MEMORY_CUDA_DIRECT_STORAGE_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/memory.h"

namespace ckptd::client {

// As Memory's CheckFileAccess and OpenFile.
absl::Status CheckDirectStorage(const Gpu& gpu, bool natively);
absl::StatusOr<std::unique_ptr<DeviceFile>> OpenDirectStorage(const Gpu& gpu, Fd fd);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_DIRECT_STORAGE_H_
