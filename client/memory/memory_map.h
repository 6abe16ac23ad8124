// Which Memory an address is in, and the buffers that are kept from one operation to the next.
#ifndef CKPTD_CLIENT_MEMORY_MEMORY_MAP_H_
#define CKPTD_CLIENT_MEMORY_MEMORY_MAP_H_

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/memory.h"
#include "client/memory/pinned_pool.h"
#include "client/memory/shared_slots.h"

namespace ckptd::client {

// Pinning a buffer is slow, so queues and shared slots are pooled. Thread-safe.
class MemoryMap {
 public:
  // Goes back to the pool, once its work is done. It must not outlive the map.
  using BorrowedQueue = std::unique_ptr<Queue, std::function<void(Queue*)>>;

  // Adds a kind of device to all maps that are made from now on.
  static void AddDeviceKind(std::function<std::unique_ptr<DeviceFinder>()> make_finder);

  MemoryMap();

  Memory& host() const { return *host_; }
  absl::StatusOr<Mapping> Find(const std::byte* address);
  absl::StatusOr<BorrowedQueue> Borrow(Memory& memory);
  // They go back to the pool, unless they are retired. They must not outlive the map.
  absl::StatusOr<std::shared_ptr<SharedSlots>> BorrowSlots();
  PinnedPool& pinned() { return pinned_; }

 private:
  const std::unique_ptr<Memory> host_ = NewHostMemory();
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<DeviceFinder>> finders_ ABSL_GUARDED_BY(mutex_);
  std::multimap<Memory*, std::unique_ptr<Queue>> idle_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<SharedSlots>> idle_slots_ ABSL_GUARDED_BY(mutex_);
  PinnedPool pinned_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_MEMORY_MAP_H_
