// Points in a stream, and pinned buffers that the work before one writes to.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_MARK_H_
#define CKPTD_CLIENT_MEMORY_CUDA_MARK_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/memory/cuda/driver.h"

namespace ckptd::client {

class Mark {
 public:
  // The context must be current.
  static absl::StatusOr<Mark> Record(const Gpu& gpu, CUstream stream);

  // After the work of all streams. None before CUDA 12.5.
  static absl::StatusOr<std::optional<Mark>> RecordAll(const Gpu& gpu);
  // Whether the stream got there in time.
  absl::StatusOr<bool> Await(absl::Duration limit) const;
  CUevent event() const { return event_.get(); }

 private:
  Mark(const Gpu& gpu, CudaOwned<CUevent> event) : gpu_(gpu), event_(std::move(event)) {}
  static absl::StatusOr<Mark> Create(const Gpu& gpu);

  Gpu gpu_;
  CudaOwned<CUevent> event_;
};

// Buffers are kept from one save to the next, since pinning is slow and unpinning waits for the
// whole GPU. One whose save was given up may still have a kernel on its way. Thread-safe.
class Outputs {
 public:
  struct Output {
    std::unique_ptr<PinnedBuffer> buffer;
    std::optional<Mark> written;
  };

  explicit Outputs(const Gpu& gpu) : gpu_(gpu) {}

  // The context must be current. ResourceExhausted if there is no such memory.
  absl::StatusOr<std::shared_ptr<Output>> Borrow(uint64_t bytes);

 private:
  const Gpu gpu_;
  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Output>> outputs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_MARK_H_
