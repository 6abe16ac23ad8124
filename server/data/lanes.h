// The server's fixed set of lanes, and the links that wait for one.
#ifndef CKPTD_SERVER_DATA_LANES_H_
#define CKPTD_SERVER_DATA_LANES_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/pages.h"
#include "common/wait.h"
#include "server/data/grant.h"
#include "server/data/link.h"
#include "server/data/turn.h"
#include "server/store/disk.h"

namespace ckptd::server {

// Each lane has its slots, a disk queue and a thread. A waiting link has none of these. The
// destructor ends every turn. Thread-safe.
class Lanes {
 public:
  struct Options {
    size_t count;
    absl::Duration turn;
    absl::Duration patience;
  };

  static absl::StatusOr<std::unique_ptr<Lanes>> Start(Disk& disk, const Options& options);
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();

  // Links get lanes in the order they come.
  void Enqueue(std::unique_ptr<Link> link, std::weak_ptr<const Grant> grant);
  // How many links have had one.
  uint64_t turns() const { return turns_; }

 private:
  struct Waiting {
    std::unique_ptr<Link> link;
    std::weak_ptr<const Grant> grant;
  };

  Lanes() = default;
  void Work(size_t lane, const Pages& slots, IoQueue& queue);
  // Its link is null once the lanes are stopping.
  Waiting Next(size_t lane);

  std::unique_ptr<Event> stop_;
  TurnLimits limits_;
  std::atomic<uint64_t> turns_ = 0;
  absl::Mutex mutex_;
  std::deque<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
  // The lowest idle lane goes first, so that a quiet server touches few slots.
  std::set<size_t> idle_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LANES_H_
