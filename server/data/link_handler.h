// One link's time on a lane: its requests, their disk I/O and their replies.
#ifndef CKPTD_SERVER_DATA_LINK_HANDLER_H_
#define CKPTD_SERVER_DATA_LINK_HANDLER_H_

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
#include "server/metrics/events.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

class LinkHandler {
 public:
  // `limits` is for a client that stalls, within a message or after being asked to leave.
  LinkHandler(std::unique_ptr<Link> link, std::weak_ptr<const Grant> grant,
              std::shared_ptr<const Pages> slots, IoQueue& queue, const WaitLimits& limits,
              Events& events = Events::None())
      : link_(std::move(link)),
        grant_(std::move(grant)),
        slots_(std::move(slots)),
        queue_(queue),
        limits_(limits),
        events_(events) {}
  LinkHandler(const LinkHandler&) = delete;
  LinkHandler& operator=(const LinkHandler&) = delete;
  // Closes the link, then waits for the disks. After that nothing touches the slots.
  ~LinkHandler();

  // Returns why the turn ended. A client that is done just closes its link.
  // `wanted` is asked, with how long the turn has lasted, whether the link is to leave.
  absl::Status Serve(const std::function<bool(absl::Duration)>& wanted,
                     const std::function<bool()>& others_wait);

 private:
  struct Slot {
    std::unique_ptr<SlotJob> job;  // Null while the client has the slot.
    std::vector<absl::Status> outcomes;
    size_t running = 0;
  };

  // A direct put has one for both of its requests.
  struct Tally {
    const char* transport;
    Events::Operation operation;
    uint64_t bytes;
    absl::Time start;
  };

  Tally TallyFor(const v1::Request& request, const Grant& grant) const;
  absl::Status Begin(v1::Request request);
  absl::StatusOr<std::unique_ptr<SlotJob>> JobFor(v1::Request request, const Grant& grant);
  void Reap();
  absl::Status Reply(uint32_t index, const absl::Status& started);

  std::unique_ptr<Link> link_;
  const std::weak_ptr<const Grant> grant_;
  std::shared_ptr<const Pages> slots_;
  IoQueue& queue_;
  const WaitLimits limits_;
  Events& events_;
  std::array<Slot, kSlotsPerLane> work_;
  std::array<std::unique_ptr<SlotJob>, kSlotsPerLane> unfinished_;
  std::array<Tally, kSlotsPerLane> tallies_{};
  std::array<bool, kSlotsPerLane> has_noise_{};
  std::deque<uint32_t> finished_;  // Slots whose disk I/O is done.
  size_t running_ = 0;
  bool yield_ = false;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LINK_HANDLER_H_
