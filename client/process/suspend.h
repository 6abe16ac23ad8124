// Suspending and resuming another process's use of its GPUs, through the CUDA driver. Its host
// threads go on, and block at their next CUDA call.
//
// The calling process must live until these return, or the other may be left locked or worse.
#ifndef CKPTD_CLIENT_PROCESS_SUSPEND_H_
#define CKPTD_CLIENT_PROCESS_SUSPEND_H_

#include <sys/types.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/process/suspend_store.h"

namespace ckptd::client {

// The driver keeps the GPU memory in the process's own host memory.
absl::Status SuspendProcess(pid_t pid, absl::Duration lock_timeout);
absl::Status ResumeProcess(pid_t pid);

// The GPU memory goes to a pinned checkpoint, which is durable before the driver lets go of it.
absl::StatusOr<Report> SuspendProcessTo(pid_t pid, const Url& url, absl::Duration lock_timeout,
                                        const SuspendOptions& options);
absl::StatusOr<Report> ResumeProcessFrom(pid_t pid, const Url& url, const SuspendOptions& options);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_SUSPEND_H_
