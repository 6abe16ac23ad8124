#include "common/wait.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "common/clock.h"

namespace ckptd {

absl::StatusOr<std::unique_ptr<Event>> Event::Create() {
  Fd fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!fd.valid()) return ErrnoError(errno, "cannot make an eventfd");
  return std::unique_ptr<Event>(new Event(std::move(fd)));
}

void Event::Set() {
  set_ = true;
  eventfd_write(fd_.get(), 1);
}

void Event::Clear() {
  set_ = false;
  eventfd_t count = 0;
  eventfd_read(fd_.get(), &count);
}

absl::StatusOr<bool> Poll(std::span<pollfd> fds, const WaitLimits& limits) {
  std::vector<pollfd> all(fds.begin(), fds.end());
  all.push_back({.fd = limits.cancel == nullptr ? -1 : limits.cancel->fd(), .events = POLLIN});
  const absl::Time deadline = SteadyNow() + limits.timeout;
  while (true) {
    const timespec left = absl::ToTimespec(std::max(deadline - SteadyNow(), absl::ZeroDuration()));
    const int ready = ppoll(all.data(), all.size(), &left, nullptr);
    if (ready < 0 && errno == EINTR) continue;
    if (ready < 0) return ErrnoError(errno, "poll");
    if (all.back().revents != 0) return absl::CancelledError("interrupted");
    std::copy_n(all.begin(), fds.size(), fds.begin());
    return ready > 0;
  }
}

absl::Status Await(int fd, int16_t events, const WaitLimits& limits) {
  pollfd one{.fd = fd, .events = events};
  const auto signs = [&] { return limits.signs == nullptr ? 0 : limits.signs->load(); };
  while (true) {
    const uint64_t before = signs();
    ASSIGN_OR_RETURN(const bool ready, Poll({&one, 1}, limits));
    if (ready) return absl::OkStatus();
    if (signs() == before) return Silence(limits);
  }
}

absl::Status Silence(const WaitLimits& limits) {
  return Error(Code::kUnavailable, "no answer for ", absl::FormatDuration(limits.timeout));
}

}  // namespace ckptd
