#include "client/memory/memory_map.h"

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

struct DeviceKinds {
  absl::Mutex mutex;
  std::vector<std::function<std::unique_ptr<DeviceFinder>()>> makers = {NewCudaFinder};
};

DeviceKinds& Kinds() {
  static auto* kinds = new DeviceKinds();
  return *kinds;
}

}  // namespace

void MemoryMap::AddDeviceKind(std::function<std::unique_ptr<DeviceFinder>()> make_finder) {
  const absl::MutexLock lock(&Kinds().mutex);
  Kinds().makers.push_back(std::move(make_finder));
}

MemoryMap::MemoryMap() {
  const absl::MutexLock lock(&Kinds().mutex);
  for (const auto& make : Kinds().makers) finders_.push_back(make());
}

absl::StatusOr<Memory*> MemoryMap::Find(const std::byte* address) {
  const absl::MutexLock lock(&mutex_);
  for (const std::unique_ptr<DeviceFinder>& finder : finders_) {
    ASSIGN_OR_RETURN(Memory* const memory, finder->Find(address));
    if (memory != nullptr) return memory;
  }
  return host_.get();
}

absl::StatusOr<MemoryMap::BorrowedQueue> MemoryMap::Borrow(Memory& memory) {
  std::unique_ptr<Queue> queue;
  {
    const absl::MutexLock lock(&mutex_);
    if (auto node = idle_.extract(&memory)) queue = std::move(node.mapped());
  }
  if (queue == nullptr) {
    ASSIGN_OR_RETURN(queue, memory.NewQueue());
  }
  return BorrowedQueue(queue.release(), [this, &memory](Queue* used) {
    std::unique_ptr<Queue> owned(used);
    if (!owned->Wait().ok()) return;
    const absl::MutexLock lock(&mutex_);
    idle_.emplace(&memory, std::move(owned));
  });
}

}  // namespace ckptd::client
