#include "client/process/cuda_process.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/process/proc_files.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

namespace api = checkpoint_api;

absl::Status CheckAlive(pid_t pid) {
  const std::string state = StatusOf(pid, "State:");
  if (state.empty() || state[0] == 'Z' || state[0] == 'X') {
    return Error(Code::kInternal, "there is no process ", pid);
  }
  if (const std::string group = StatusOf(pid, "Tgid:"); group != absl::StrCat(pid)) {
    return Error(Code::kInternal, pid, " is a thread; its process is ", group);
  }
  // The driver has a thread of the process do the work, and would wait for it for ever.
  if (state[0] == 'T' || state[0] == 't') {
    return Error(Code::kInternal, "process ", pid, " is stopped; continue it first");
  }
  return absl::OkStatus();
}

}  // namespace

template <typename... Arguments>
int CudaProcess::Call(const char* function, Arguments... arguments) const {
  constexpr int kNotSupported = 801;
  const auto found = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, function));
  return found == nullptr ? kNotSupported : found(arguments...);
}

absl::StatusOr<CudaProcess> CudaProcess::Find(pid_t pid, bool custom_storage) {
  RETURN_IF_ERROR(CheckAlive(pid));
  CudaProcess process(pid, dlopen("libcuda.so.1", RTLD_LAZY));
  if (process.library_ == nullptr) return absl::InternalError("there is no CUDA driver");
  if (dlsym(process.library_, "cuCheckpointProcessLock") == nullptr) {
    return absl::InternalError(
        "the CUDA driver cannot checkpoint processes; that needs driver 570");
  }
  if (!custom_storage) return process;
  process.Call("cuGetProcAddress_v2", "cuCheckpointOperationComplete", &process.complete_,
               api::kCustomStorageVersion, uint64_t{0}, static_cast<int*>(nullptr));
  if (process.complete_ != nullptr) return process;
  return Error(
      Code::kInternal, process.name(),
      " was left as it is: `ckpt run` did not start it, or it has not started CUDA yet. Without "
      "that, storing a process's GPU memory needs driver 615 or later");
}

std::string CudaProcess::name() const { return absl::StrCat("process ", pid_); }

// Its own view of its id, and the random places that the kernel gave its code, stack and heap.
absl::StatusOr<std::string> CudaProcess::Identity() const {
  constexpr size_t kFirstAfterName = 3;  // As proc(5) numbers the fields.
  constexpr std::array<size_t, 3> kPlaces = {26, 28, 47};
  const std::string stat = ReadProc(pid_, "stat");
  const std::vector<std::string> fields =
      absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  if (fields.size() <= kPlaces.back() - kFirstAfterName ||
      fields[kPlaces.back() - kFirstAfterName] == "0") {
    return Error(Code::kInternal, "cannot inspect ", name(), "; run this as its user, or as root");
  }
  std::string identity = "pid " + StatusOf(pid_, "NSpid:") + " at";
  for (const size_t field : kPlaces)
    absl::StrAppend(&identity, " ", fields[field - kFirstAfterName]);
  return identity;
}

absl::Status CudaProcess::Check(int result, absl::string_view verb) const {
  if (result == api::kSuccess) return absl::OkStatus();
  const char* text = nullptr;
  Call("cuGetErrorString", result, &text);
  return Error(result == api::kOutOfMemory ? Code::kResourceExhausted : Code::kInternal,
               "CUDA cannot ", verb, " ", name(), ": ", text != nullptr ? text : "error", " (",
               result, ")");
}

absl::StatusOr<CudaProcess::State> CudaProcess::state() const {
  State state{};
  const int result = Call("cuCheckpointProcessGetState", pid_, &state);
  if (result == api::kNotInitialized || result == api::kInvalidValue) {
    RETURN_IF_ERROR(Identity().status());
    return Error(Code::kInternal, name(), " does not use CUDA");
  }
  RETURN_IF_ERROR(Check(result, "inspect"));
  return state;
}

absl::Status CudaProcess::Expect(State wanted) const {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): long ones take two lines.
  constexpr std::array kWords = {
      "is not suspended",
      "is locked, by a suspend or a resume that is under way or was cut short; after a suspend, "
      "`ckpt resume PID` unlocks it, and after a resume, repeat that command",
      "is already suspended",
      "was lost in an earlier checkpoint or restore, and the driver cannot bring it back",
      "is being suspended; if no command is doing that any more, it is lost, and has to be killed",
      "is being resumed; if no command is doing that any more, it is lost, and has to be killed"};
  // NOLINTEND(bugprone-suspicious-missing-comma)
  ASSIGN_OR_RETURN(const State found, state());
  if (found == wanted) return absl::OkStatus();
  const auto index = static_cast<size_t>(found);
  return Error(found == State::kFailed ? Code::kInternal : Code::kAlreadyExists, name(), " ",
               index < kWords.size() ? kWords[index] : "is in a state that is not known");
}

absl::Status CudaProcess::Lock(absl::Duration timeout) const {
  api::LockArgs arguments{.timeout_ms = static_cast<unsigned>(std::clamp<int64_t>(
                              absl::ToInt64Milliseconds(timeout), 1, INT32_MAX))};
  const int result = Call("cuCheckpointProcessLock", pid_, &arguments);
  if (result != api::kNotReady) return Check(result, "lock");
  return Error(Code::kUnavailable, name(),
               " still runs: its work on the GPU did not finish within ",
               absl::FormatDuration(timeout));
}

absl::Status CudaProcess::Unlock() const {
  api::UnlockArgs arguments{};
  return Check(Call("cuCheckpointProcessUnlock", pid_, &arguments), "unlock");
}

absl::Status CudaProcess::Checkpoint(Storage** storage) const {
  api::CheckpointArgs arguments{.storage = storage};
  return Check(Call("cuCheckpointProcessCheckpoint", pid_, &arguments), "checkpoint");
}

absl::Status CudaProcess::Restore(Storage** storage) const {
  RETURN_IF_ERROR(Check(Call("cuInit", 0U), "start, to restore"));
  api::RestoreArgs arguments{.storage = storage};
  return Check(Call("cuCheckpointProcessRestore", pid_, &arguments), "restore");
}

absl::Status CudaProcess::Complete(const Storage& storage) const {
  return Check(complete_(storage.handle), "complete its work on");
}

absl::Status CudaProcess::LeaveGpus(absl::Duration lock_timeout) const {
  if (Expect(State::kRunning).ok()) RETURN_IF_ERROR(Lock(lock_timeout));
  if (Expect(State::kCheckpointed).ok()) return absl::OkStatus();
  RETURN_IF_ERROR(Expect(State::kLocked));
  return Checkpoint(nullptr);
}

absl::Status CudaProcess::ReturnToGpus() const {
  if (Expect(State::kCheckpointed).ok()) RETURN_IF_ERROR(Restore(nullptr));
  if (Expect(State::kLocked).ok()) return Unlock();
  return Expect(State::kRunning);
}

bool UsesCuda(pid_t pid) {
  const absl::StatusOr<CudaProcess> process = CudaProcess::Find(pid, false);
  return process.ok() && process->state().ok();
}

}  // namespace ckptd::client
