#include "client/memory/shared_slots.h"

#include <fcntl.h>
#include <sched.h>

#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<std::unique_ptr<SharedSlots>> SharedSlots::Create() {
  ASSIGN_OR_RETURN(auto made, Pages::AllocateShared(kLaneBytes));
  return std::unique_ptr<SharedSlots>(
      new SharedSlots(std::move(made.first), std::move(made.second), sched_getcpu()));
}

// A forked child has the descriptor too, and would keep the memory for as long as it lives.
SharedSlots::~SharedSlots() {
  pins_.clear();
  if (!retired_) fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kLaneBytes);
}

absl::StatusOr<std::span<std::byte>> SharedSlots::SlotFor(Memory& memory, uint32_t slot) {
  if (!pins_.contains(&memory)) {
    ASSIGN_OR_RETURN(pins_[&memory], memory.Pin(pages_.bytes()));
  }
  return pages_.bytes().subspan(slot * kSlotBytes, kSlotBytes);
}

}  // namespace ckptd::client
