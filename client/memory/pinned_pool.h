// Pinned host memory for a save that the store cannot keep up with. Pinning is slow, so it is done
// in the background, and the memory is kept for the next save.
#ifndef CKPTD_CLIENT_MEMORY_PINNED_POOL_H_
#define CKPTD_CLIENT_MEMORY_PINNED_POOL_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "client/memory/memory.h"
#include "common/limits.h"
#include "common/pages.h"

namespace ckptd::client {

// For one save at a time. It must not outlive the Memories that have pinned it.
class PinnedPool {
 public:
  static constexpr uint64_t kChunkBytes = 64 * kMiB;

  // How many chunks a process that saves from so many GPUs may have now. It gives up any others.
  size_t Allowance(size_t gpus);
  // Empty while it is being pinned. That is begun for the next few too, up to `count` in all.
  absl::StatusOr<std::span<std::byte>> Chunk(size_t index, size_t count, Memory& gpu);

 private:
  struct Pinned {
    Pages pages;
    std::shared_ptr<void> pin;
  };

  std::deque<Pinned> ready_;
  std::deque<std::future<absl::StatusOr<Pinned>>> coming_;
};

// What one of `sharers` may hold of the host's memory, if `free` is left beside what it `holds`. If
// each takes that much, they use half of what was free before any of them took some.
constexpr uint64_t SafeShare(uint64_t free, uint64_t holds, double sharers) {
  return (static_cast<uint64_t>(static_cast<double>(free) / sharers) + holds) / 2;
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_PINNED_POOL_H_
