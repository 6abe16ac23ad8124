// A process that `ckpt run` started, and that uses CUDA, as `ckpt` sees it.
#ifndef CKPTD_CLIENT_PROCESS_MEMBER_H_
#define CKPTD_CLIENT_PROCESS_MEMBER_H_

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "ckptd/process.pb.h"
#include "client/preload/interface.h"
#include "client/process/cuda_process.h"
#include "common/net/socket.h"

namespace ckptd::client {

// Whether it is such a process. It touches nothing.
bool IsMember(pid_t pid);

enum class Fate : uint8_t { kRuns, kSuspended, kSilent, kLost, kEnded };
std::string Describe(pid_t pid, Fate fate);

// Its errors name the process. For one thread at a time.
class Member {
 public:
  // Returns whether to go on.
  using OnProgress = std::function<bool(const process::Reply&)>;

  // Nothing, if it has ended, or is asked to resume and has never been suspended. `patience` is
  // for its silences.
  static absl::StatusOr<std::optional<Member>> Connect(pid_t pid, preload::Ask ask,
                                                       absl::Duration patience);

  const CudaProcess& process() const { return process_; }
  // Its last reply, even to a request that failed.
  const process::Reply& reply() const { return reply_; }

  absl::Status Ask(const process::Request& request, const OnProgress& on_progress = {});
  absl::Status Ask(process::Request::Kind kind);

  // Unless it does, it may still be at work on a request.
  bool answers() const { return broken_.ok(); }
  // After a failure.
  Fate fate() const;

 private:
  Member(CudaProcess process, Socket socket, absl::Duration patience);

  static absl::StatusOr<std::optional<Member>> Greet(pid_t pid, preload::Ask ask,
                                                     absl::Duration patience);
  absl::Status Exchange(const process::Request& request, const OnProgress& on_progress);

  CudaProcess process_;
  Socket socket_;
  Fd ended_;  // A child that it has forked may keep the connection open.
  WaitLimits limits_;
  process::Reply reply_;
  absl::Status broken_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_MEMBER_H_
