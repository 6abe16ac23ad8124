// Accepting connections through a shortage of descriptors or memory.
#ifndef CKPTD_COMMON_NET_ACCEPTOR_H_
#define CKPTD_COMMON_NET_ACCEPTOR_H_

#include <poll.h>

#include <span>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "common/fd.h"
#include "common/wait.h"

namespace ckptd {

// During a shortage, connections wait in the kernel's queue. Not thread-safe.
class Acceptor {
 public:
  // `listener` must be non-blocking. A connection is taken only if `spare` more descriptors are
  // free. `what` names the connections in the log.
  Acceptor(Fd listener, std::string what, int spare)
      : listener_(std::move(listener)), what_(std::move(what)), spare_(spare) {}

  // Waits for a connection, for one of `others`, or for `limits` to end. Returns a non-blocking
  // connection if there is one.
  Fd Next(std::span<pollfd> others, const WaitLimits& limits);
  // Whether a connection has been left waiting.
  bool in_shortage() const { return in_shortage_; }
  int fd() const { return listener_.get(); }

 private:
  Fd Accept();
  void NoteShortage(const absl::Status& why);

  const Fd listener_;
  const std::string what_;
  const int spare_;
  bool in_shortage_ = false;
  absl::Time logged_ = absl::InfinitePast();
};

// Unavailable unless the process could open `count` more. `any` is one that it has open.
absl::Status CheckFreeDescriptors(int any, int count);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_ACCEPTOR_H_
