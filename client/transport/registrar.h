// Registering the caller's memory with a NIC, for the length of one operation.
#ifndef CKPTD_CLIENT_TRANSPORT_REGISTRAR_H_
#define CKPTD_CLIENT_TRANSPORT_REGISTRAR_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/transport/transport.h"
#include "common/rdma/verbs.h"

namespace ckptd::client {

// Allocations are registered, not tensors, in windows that the NIC's limits allow. A window is
// registered when it is first needed and dropped soon after its last use, so that little is pinned
// at a time. GPU memory goes by dma-buf, else by nvidia-peermem. No region has remote access.
// Thread-safe.
class Registrar {
 public:
  // `domain` must outlive the registrar and the segments that it gives out.
  Registrar(ibv_pd* domain, uint64_t max_region_bytes, const MemoryRanges& memory_ranges);

  absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> bytes,
                                                 uint64_t slot_offset);
  std::set<std::string> registrations() const;

 private:
  struct Window {
    std::span<std::byte> bytes;
    bool own = false;  // A buffer of the library's.
    std::weak_ptr<ibv_mr> region;
    absl::Status failure;
  };
  using Windows = std::map<std::byte*, Window>;  // By their end.

  absl::StatusOr<std::shared_ptr<ibv_mr>> Acquire(Memory& memory, Window& window)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<MemoryRegion> Register(Memory& memory, const Window& window)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ibv_pd* const domain_;
  const bool written_;
  mutable absl::Mutex mutex_;
  std::map<Memory*, Windows> windows_ ABSL_GUARDED_BY(mutex_);
  std::map<std::byte*, Window> buffers_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<ibv_mr>> recent_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<ibv_mr>> kept_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> registrations_ ABSL_GUARDED_BY(mutex_);
};

// Cuts the union of `ranges` into windows of at most `largest` bytes, in ascending order. Ranges
// that only touch stay apart unless `join_neighbours`: one dma-buf cannot span two allocations.
std::vector<std::span<std::byte>> PlanWindows(std::vector<std::span<std::byte>> ranges,
                                              uint64_t largest, bool join_neighbours);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_REGISTRAR_H_
