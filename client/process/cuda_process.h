// Another process, as the CUDA driver's checkpoint API sees it:
//
//   running -Lock-> locked -Checkpoint-> checkpointed -Restore-> locked -Unlock-> running
//
// With custom storage, Checkpoint and Restore stop half way, with the process's GPU memory mapped
// into this one. Only Complete leads on from there, and nothing leads back.
#ifndef CKPTD_CLIENT_PROCESS_CUDA_PROCESS_H_
#define CKPTD_CLIENT_PROCESS_CUDA_PROCESS_H_

#include <sys/types.h>

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/process/checkpoint_api.h"

namespace ckptd::client {

class CudaProcess {
 public:
  using State = checkpoint_api::State;
  using Storage = checkpoint_api::StorageInfo;

  // Changes nothing in the process. Fails if there is none, or the driver cannot checkpoint.
  static absl::StatusOr<CudaProcess> Find(pid_t pid, bool custom_storage);

  pid_t pid() const { return pid_; }
  // Such as "process 12".
  std::string name() const;
  // The same for the process's whole life, and after CRIU has restored it.
  absl::StatusOr<std::string> Identity() const;

  absl::StatusOr<State> state() const;
  // Says what the process is instead.
  absl::Status Expect(State wanted) const;

  absl::Status Lock(absl::Duration timeout) const;
  absl::Status Unlock() const;
  // With null, the driver keeps the memory in the process's own host memory.
  absl::Status Checkpoint(Storage** storage) const;
  absl::Status Restore(Storage** storage) const;
  absl::Status Complete(const Storage& storage) const;
  // All the steps without custom storage, from whatever state it is in.
  absl::Status LeaveGpus(absl::Duration lock_timeout) const;
  absl::Status ReturnToGpus() const;

 private:
  CudaProcess(pid_t pid, void* library) : pid_(pid), library_(library) {}

  template <typename... Arguments>
  int Call(const char* function, Arguments... arguments) const;
  absl::Status Check(int result, absl::string_view verb) const;

  pid_t pid_;
  void* library_;
  int (*complete_)(void* handle) = nullptr;
};

// As far as the driver says.
bool UsesCuda(pid_t pid);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_CUDA_PROCESS_H_
