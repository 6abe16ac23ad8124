#include "common/net/acceptor.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/status.h"

namespace ckptd {
namespace {

constexpr absl::Duration kShortagePause = absl::Milliseconds(20);
constexpr absl::Duration kShortageLogInterval = absl::Seconds(10);

}  // namespace

Fd Acceptor::Next(std::span<pollfd> others, const WaitLimits& limits) {
  // The listener stays readable all through a shortage, so it is tried at intervals.
  const bool retry = std::exchange(in_shortage_, false);
  std::vector<pollfd> fds(others.begin(), others.end());
  fds.push_back({.fd = retry ? -1 : fd(), .events = POLLIN});
  const absl::Status polled =
      Poll(fds, {retry ? kShortagePause : limits.timeout, limits.cancel}).status();
  if (absl::IsCancelled(polled)) return {};
  if (!polled.ok()) {  // poll, too, is subject to the limit on descriptors.
    NoteShortage(polled);
    absl::SleepFor(kShortagePause);
    return {};
  }
  std::copy_n(fds.begin(), others.size(), others.begin());
  return retry || fds.back().revents != 0 ? Accept() : Fd();
}

Fd Acceptor::Accept() {
  std::vector<Fd> spares;
  spares.reserve(spare_);
  for (int taken = 0; taken < spare_; ++taken) spares.emplace_back(fcntl(fd(), F_DUPFD_CLOEXEC, 0));
  Fd accepted(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const int error = accepted.valid() ? 0 : errno;
  if (error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM)
    NoteShortage(ErrnoError(error, "accept"));
  return accepted;
}

void Acceptor::NoteShortage(const absl::Status& why) {
  in_shortage_ = true;
  if (SteadyNow() < logged_ + kShortageLogInterval) return;
  logged_ = SteadyNow();
  Log(Level::kWarning, "new ", what_, " must wait: ", why.message());
}

absl::Status CheckFreeDescriptors(int any, int count) {
  std::vector<Fd> held;
  while (std::ssize(held) < count) {
    if (!held.emplace_back(fcntl(any, F_DUPFD_CLOEXEC, 0)).valid()) {
      return Error(Code::kUnavailable, "fewer than ", count,
                   " descriptors are free; raise the limit with \"ulimit -n\" or LimitNOFILE");
    }
  }
  return absl::OkStatus();
}

}  // namespace ckptd
