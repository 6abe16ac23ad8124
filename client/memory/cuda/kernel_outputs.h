// Pinned buffers that kernels write their results to.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_KERNEL_OUTPUTS_H_
#define CKPTD_CLIENT_MEMORY_CUDA_KERNEL_OUTPUTS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/stream_event.h"

namespace ckptd::client {

// Buffers are kept from one save to the next, since pinning is slow and unpinning waits for the
// whole GPU. One whose save was given up may still have a kernel on its way. Thread-safe.
class KernelOutputs {
 public:
  struct Output {
    std::unique_ptr<PinnedBuffer> buffer;
    std::optional<StreamEvent> written;
  };

  explicit KernelOutputs(const Gpu& gpu) : gpu_(gpu) {}

  // The context must be current. ResourceExhausted if there is no such memory.
  absl::StatusOr<std::shared_ptr<Output>> Borrow(uint64_t bytes);

 private:
  const Gpu gpu_;
  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Output>> outputs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_KERNEL_OUTPUTS_H_
