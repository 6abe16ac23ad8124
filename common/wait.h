// Waiting on descriptors, always with a deadline and a way to be interrupted.
#ifndef CKPTD_COMMON_WAIT_H_
#define CKPTD_COMMON_WAIT_H_

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/time/time.h"
#include "common/fd.h"
#include "common/status.h"

namespace ckptd {

// Called about ten times a second during a wait. A failure ends the wait, and is its result.
using CancelCheck = std::function<absl::Status()>;
inline constexpr absl::Duration kCheckInterval = absl::Milliseconds(100);

// A flag that poll can wait for. Thread-safe.
class Event {
 public:
  static absl::StatusOr<std::unique_ptr<Event>> Create();

  void Set();
  void Clear();
  bool is_set() const { return set_; }
  int fd() const { return fd_.get(); }

 private:
  explicit Event(Fd fd) : fd_(std::move(fd)) {}

  Fd fd_;
  std::atomic<bool> set_ = false;
};

// How long to wait for the next sign of life from a peer, and what ends the wait early.
struct WaitLimits {
  absl::Duration timeout;
  const Event* cancel = nullptr;
  const std::atomic<uint64_t>* signs = nullptr;  // Of life, that came another way.
};

// Returns whether any descriptor became ready in time, or Cancelled.
absl::StatusOr<bool> Poll(std::span<pollfd> fds, const WaitLimits& limits);

// As Poll, for one descriptor; running out of time is Unavailable.
absl::Status Await(int fd, int16_t events, const WaitLimits& limits);

absl::Status Silence(const WaitLimits& limits);

}  // namespace ckptd

#endif  // CKPTD_COMMON_WAIT_H_
