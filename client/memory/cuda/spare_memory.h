// The GPU memory that the caller does not need, and borrowing it for a save's copies.
//
// The memory comes from a pool of the library's own. Between saves it stays there, ready, and the
// driver takes it back if another allocation in the process would otherwise fail.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_SPARE_MEMORY_H_
#define CKPTD_CLIENT_MEMORY_CUDA_SPARE_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/stream_event.h"

namespace ckptd::client {

// Thread-safe.
class SpareMemory {
 public:
  SpareMemory(const Gpu& gpu, CUdevice device) : gpu_(gpu), device_(device) {}
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;
  ~SpareMemory();

  // See Memory::Spare. Without a headroom, it watches the GPU for a while after each call to learn
  // how much is needed, and so the first call finds nothing spare.
  uint64_t Available(std::optional<uint64_t> headroom);

  // For work on `stream`, whose context must be current. ResourceExhausted if there is no room.
  absl::StatusOr<std::byte*> Borrow(uint64_t bytes, CUstream stream);
  // From outside the pool, since only a dma-buf can give a pool's memory to a NIC. The driver
  // cannot take it back, and giving it back waits for all of the GPU's work.
  absl::StatusOr<std::byte*> BorrowPlain(uint64_t bytes);
  // `used` is past the last work on it, or null if that is unknown.
  void GiveBack(std::byte* memory, const StreamEvent* used);

 private:
  struct Usage {
    uint64_t total = 0;
    uint64_t by_others = 0;
  };

  Usage Measure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MakePool() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch();

  const Gpu gpu_;
  const CUdevice device_;
  absl::Mutex mutex_;
  CudaOwned<CUmemoryPool> pool_ ABSL_GUARDED_BY(mutex_);
  CudaOwned<CUstream> stream_ ABSL_GUARDED_BY(mutex_);            // Frees happen on it.
  std::map<std::byte*, uint64_t> plain_ ABSL_GUARDED_BY(mutex_);  // With their sizes.
  uint64_t peak_ ABSL_GUARDED_BY(mutex_) = 0;                     // Of what others use.
  absl::Time watch_until_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread watcher_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_SPARE_MEMORY_H_
