// One device's protection domain for the length of an operation, and the ways to register memory in
// it. GPU memory goes by dma-buf, or else by nvidia-peermem. No region has remote access.
#ifndef CKPTD_CLIENT_RDMA_NIC_DOMAIN_H_
#define CKPTD_CLIENT_RDMA_NIC_DOMAIN_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/memory/memory.h"
#include "common/rdma/ports.h"
#include "common/rdma/verbs.h"
#include "common/status.h"

namespace ckptd::client {

// It must outlive its regions. Thread-safe.
class NicDomain {
 public:
  // ResourceExhausted means that it may work once other memory has been deregistered.
  struct Part {
    std::span<std::byte> bytes;
    absl::StatusOr<MemoryRegion> region;
  };

  // `written` says that the NIC is to write the memory.
  static absl::StatusOr<std::unique_ptr<NicDomain>> Open(const RdmaPort& port, bool written);

  ibv_pd* get() const { return domain_.get(); }

  // Returns parts that cover the window, in order. That is one, unless the window is too large for
  // the device or has to be registered an allocation at a time. `checked` says that CheckPinnable
  // has passed for it.
  std::vector<Part> Register(Memory& memory, std::span<std::byte> window, bool checked);
  // As one region, or not at all.
  absl::StatusOr<MemoryRegion> RegisterWhole(Memory& memory, std::span<std::byte> bytes,
                                             bool checked);
  // A buffer of the library's, on the host.
  absl::StatusOr<MemoryRegion> RegisterOwn(std::span<std::byte> bytes) const;
  // The ways that have worked so far.
  std::set<std::string> registrations() const;

 private:
  NicDomain(const RdmaPort& port, ProtectionDomain domain, uint64_t largest, bool written)
      : keep_open_(port.keep_open),
        domain_(std::move(domain)),
        largest_(largest),
        written_(written) {}

  int access() const;
  absl::StatusOr<MemoryRegion> ByDmaBuf(Memory& memory, std::span<std::byte> bytes);
  absl::StatusOr<MemoryRegion> ByAddress(Memory& memory, std::span<std::byte> bytes, bool checked);
  void Note(const char* way);

  const std::shared_ptr<const void> keep_open_;
  const ProtectionDomain domain_;
  const uint64_t largest_;
  const bool written_;
  std::atomic<bool> peermem_first_ = false;  // It has worked where dma-buf did not.
  mutable absl::Mutex mutex_;
  std::set<std::string> registrations_ ABSL_GUARDED_BY(mutex_);
};

// Whether a GPU's memory has to be registered by nvidia-peermem. Asking the NICs takes time, so
// their answer is kept. Thread-safe.
class PeermemNeed {
 public:
  bool Holds(Memory& gpu, const DeviceChoice& devices);

 private:
  std::once_flag asked_;
  bool nics_take_dma_buf_ = true;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_NIC_DOMAIN_H_
