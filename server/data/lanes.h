// The server's fixed set of lanes, and the links that wait for one.
#ifndef CKPTD_SERVER_DATA_LANES_H_
#define CKPTD_SERVER_DATA_LANES_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/pages.h"
#include "common/wait.h"
#include "server/data/grant.h"
#include "server/data/link.h"
#include "server/data/link_handler.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Each lane has its slots, a disk queue and a thread, all on one NUMA node. A waiting link has none
// of these. The destructor ends every turn. Thread-safe.
class Lanes {
 public:
  struct Options {
    size_t count;
    absl::Duration turn;  // While others wait, a link is asked to leave after this long.
    absl::Duration limits;
    std::vector<std::vector<int>> nodes;  // The cores of each.
    Events& events;
  };

  static absl::StatusOr<std::unique_ptr<Lanes>> Start(Disk& disk, const Options& options);
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();

  // The session with the fewest lanes gets the next, near its link if one is idle there.
  void Enqueue(std::unique_ptr<Link> link, std::weak_ptr<const Grant> grant);
  // How many links have had one.
  uint64_t turns() const { return turns_; }
  size_t busy();
  size_t waiting();

 private:
  struct Waiting {
    std::unique_ptr<Link> link;
    std::weak_ptr<const Grant> grant;
  };

  struct Lane {
    std::vector<int> cpus;  // Empty: any.
    bool idle = true;
    Waiting next;
  };

  explicit Lanes(Events& events) : events_(events) {}
  void Work(Lane& lane, const std::shared_ptr<const Pages>& slots, IoQueue& queue);
  // Its link is null once the lanes are stopping.
  Waiting Next(Lane& lane);
  void HandOut() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // With how many lanes its session has.
  std::pair<std::deque<Waiting>::iterator, int> Neediest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsWanted(const std::weak_ptr<const Grant>& holder, absl::Duration held);

  Events& events_;
  std::unique_ptr<Event> stop_;
  absl::Duration turn_;
  WaitLimits limits_;
  std::atomic<uint64_t> turns_ = 0;
  absl::Mutex mutex_;
  std::deque<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
  std::deque<Lane> lanes_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LANES_H_
