#include "client/memory/memory_map.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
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

void* LoadedCudaDriver() {
  static std::atomic<void*> driver = nullptr;
  static std::atomic<uint64_t> loads_when_absent = 0;
  if (driver != nullptr) return driver;
  // A dlopen that fails searches the disk, so it is tried again only after something was loaded.
  uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* count) {
        *static_cast<uint64_t*>(count) = info->dlpi_adds;
        return 1;
      },
      &loads);
  if (loads == loads_when_absent) return nullptr;
  if (void* found = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) return driver = found;
  loads_when_absent = loads;
  return nullptr;
}

void MemoryMap::AddDeviceKind(std::function<std::unique_ptr<DeviceFinder>()> make_finder) {
  const absl::MutexLock lock(&Kinds().mutex);
  Kinds().makers.push_back(std::move(make_finder));
}

MemoryMap::MemoryMap() {
  const absl::MutexLock lock(&Kinds().mutex);
  for (const auto& make : Kinds().makers) finders_.push_back(make());
}

absl::StatusOr<Mapping> MemoryMap::Find(const std::byte* address) {
  const absl::MutexLock lock(&mutex_);
  for (const std::unique_ptr<DeviceFinder>& finder : finders_) {
    ASSIGN_OR_RETURN(const Mapping found, finder->Find(address));
    if (found.memory != nullptr) return found;
  }
  return Mapping{host_.get()};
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

absl::StatusOr<std::shared_ptr<SharedSlots>> MemoryMap::BorrowSlots() {
  std::unique_ptr<SharedSlots> slots;
  if (const absl::MutexLock lock(&mutex_); !idle_slots_.empty()) {
    slots = std::move(idle_slots_.back());
    idle_slots_.pop_back();
  }
  if (slots == nullptr) {
    ASSIGN_OR_RETURN(slots, SharedSlots::Create());
  }
  return std::shared_ptr<SharedSlots>(slots.release(), [this](SharedSlots* used) {
    std::unique_ptr<SharedSlots> owned(used);
    if (owned->retired()) return;
    const absl::MutexLock lock(&mutex_);
    idle_slots_.push_back(std::move(owned));
  });
}

}  // namespace ckptd::client
