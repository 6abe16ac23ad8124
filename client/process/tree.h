// Suspending and resuming a process and its descendants, which `ckpt run` started, all or none.
//
// Their memory is one checkpoint, which is pinned before any of them releases anything. Each
// process knows whether it has its memory, and which checkpoint has it otherwise. So whenever the
// caller dies, each either runs on by itself, or is brought back by a resume.
#ifndef CKPTD_CLIENT_PROCESS_TREE_H_
#define CKPTD_CLIENT_PROCESS_TREE_H_

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/process/suspend_store.h"

namespace ckptd::client {

struct TreeReport {
  Report report;
  Url url;
  std::vector<pid_t> pids;
  std::vector<std::string> notes;
  absl::Duration in_driver;
};

// Those of them that `ckpt run` started, and that use CUDA.
std::vector<pid_t> MembersOf(pid_t root);

// These two consult the progress callback once before they touch anything.
absl::StatusOr<TreeReport> SuspendTree(pid_t root, const Url& url, absl::Duration lock_timeout,
                                       const SuspendOptions& options);
// With no URL, it is the one that they were suspended to. Nothing, if none has released its memory.
absl::StatusOr<std::optional<TreeReport>> ResumeTree(pid_t root, const std::optional<Url>& url,
                                                     absl::Duration lock_timeout,
                                                     const SuspendOptions& options);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_TREE_H_
