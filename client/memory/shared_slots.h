// A lane's worth of slots in a memfd, which a ckptd on this host maps too.
#ifndef CKPTD_CLIENT_MEMORY_SHARED_SLOTS_H_
#define CKPTD_CLIENT_MEMORY_SHARED_SLOTS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "client/memory/memory.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/pages.h"

namespace ckptd::client {

// It must not outlive the Memories that have pinned it. Not thread-safe.
class SharedSlots {
 public:
  static absl::StatusOr<std::unique_ptr<SharedSlots>> Create();
  ~SharedSlots();

  int fd() const { return fd_.get(); }
  // The core that made them, and so is near them; or -1.
  int cpu() const { return cpu_; }
  // A slot that the memory's queues can copy from and to.
  absl::StatusOr<std::span<std::byte>> SlotFor(Memory& memory, uint32_t slot);

  // The server may still be reading or writing them, so they must never be used again.
  void Retire() { retired_ = true; }
  bool retired() const { return retired_; }

 private:
  SharedSlots(Pages pages, Fd fd, int cpu)
      : pages_(std::move(pages)), fd_(std::move(fd)), cpu_(cpu) {}

  const Pages pages_;
  const Fd fd_;
  const int cpu_;
  std::map<Memory*, std::shared_ptr<void>> pins_;
  bool retired_ = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_SHARED_SLOTS_H_
