// One link's time on a lane: its requests, their disk I/O and their replies.
#ifndef CKPTD_SERVER_DATA_TURN_H_
#define CKPTD_SERVER_DATA_TURN_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/limits.h"
#include "common/wait.h"
#include "server/data/grant.h"
#include "server/data/link.h"
#include "server/data/slot_job.h"
#include "server/store/disk.h"

namespace ckptd::server {

struct TurnLimits {
  absl::Duration turn;  // While others wait, a link is asked to leave after this long.
  Patience patience;    // For a client that stalls, within a message or after being asked to leave.
};

class Turn {
 public:
  Turn(std::unique_ptr<Link> link, std::weak_ptr<const Grant> grant, std::span<std::byte> slots,
       IoQueue& queue, const TurnLimits& limits)
      : link_(std::move(link)),
        grant_(std::move(grant)),
        slots_(slots),
        queue_(queue),
        limits_(limits) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  // Closes the link, then waits for the disks. After that nothing touches the slots.
  ~Turn();

  // Returns why the turn ended. A client that is done just closes its link.
  absl::Status Serve(const std::function<bool()>& others_wait);

 private:
  struct Slot {
    std::unique_ptr<SlotJob> job;  // Null while the client has the slot.
    std::vector<absl::Status> outcomes;
    size_t running = 0;
  };

  absl::Status Begin(v1::Request request);
  void Reap();
  absl::Status Reply(uint32_t index, const absl::Status& started);

  std::unique_ptr<Link> link_;
  const std::weak_ptr<const Grant> grant_;
  const std::span<std::byte> slots_;
  IoQueue& queue_;
  const TurnLimits limits_;
  std::array<Slot, kSlotsPerLane> work_;
  std::deque<uint32_t> finished_;  // Slots whose disk I/O is done.
  size_t running_ = 0;
  bool yield_ = false;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_TURN_H_
