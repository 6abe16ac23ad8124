#include "client/process/suspend.h"

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/memory/nvml.h"
#include "client/process/cuda_process.h"
#include "client/process/image.h"
#include "client/process/mapped_memory.h"
#include "common/backoff.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

using ProcessState = CudaProcess::State;

// Opens the GPUs that the process uses, and returns how much it has on them at most.
absl::StatusOr<uint64_t> OpenGpusOf(const CudaProcess& process, Context& context, Gpus& gpus) {
  std::map<std::string, uint64_t> sizes = GpuBytesOf(process.pid());
  const bool known = !sizes.empty();
  if (!known) {
    ASSIGN_OR_RETURN(const std::vector<GpuFacts> visible, DescribeGpus());
    for (const GpuFacts& gpu : visible) sizes[gpu.uuid] = 0;
  }
  uint64_t total = 0;
  for (const auto& [uuid, bytes] : sizes) {
    RETURN_IF_ERROR(AddGpu(uuid, context, v1::Request::PUT, gpus));
    total += known ? bytes : gpus[uuid]->UsedBytes();
  }
  return total;
}

// For a process that is locked, with its memory as it was.
absl::Status LetRun(const CudaProcess& process, const absl::Status& why) {
  const absl::Status unlocked = process.Unlock();
  if (unlocked.ok()) return Annotate(why, process.name() + " still runs");
  return Error(Code::kInternal, why.message(), "; and then ", unlocked.message());
}

absl::Status CheckpointOrLetRun(const CudaProcess& process, CudaProcess::Storage** storage) {
  const absl::Status checkpointed = process.Checkpoint(storage);
  return checkpointed.ok() ? checkpointed : LetRun(process, checkpointed);
}

absl::Status Lost(const CudaProcess& process, absl::string_view why) {
  return Error(Code::kInternal, process.name(), " is lost, and has to be killed: ", why);
}

// Giving up would lose the process, so this ends only when the save works or the process is gone.
absl::StatusOr<Report> SaveUntilDone(const CudaProcess& process, const Url& url,
                                     SuspendOptions options, const State& state, absl::Status why) {
  options.progress = {};
  Backoff backoff({absl::Seconds(1), absl::Seconds(1)});
  while (process.Expect(ProcessState::kCheckpointing).ok()) {
    Log(Level::kWarning, "ckpt: ", why.message(), "; trying again, since ", process.name(),
        " cannot be put back without host memory, and would be lost");
    absl::SleepFor(backoff.Next());
    const auto once = [&]() -> absl::StatusOr<Report> {
      ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
      ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, store.OpenSave(0));
      return store.SaveAndPin(*save, state);
    };
    absl::StatusOr<Report> report = once();
    if (report.ok()) return report;
    why = report.status();
  }
  return why;
}

}  // namespace

absl::Status SuspendProcess(pid_t pid, absl::Duration lock_timeout) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, false));
  RETURN_IF_ERROR(process.Expect(ProcessState::kRunning));
  RETURN_IF_ERROR(process.Lock(lock_timeout));
  return CheckpointOrLetRun(process, nullptr);
}

absl::Status ResumeProcess(pid_t pid) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, false));
  if (!process.Expect(ProcessState::kLocked).ok()) {
    RETURN_IF_ERROR(process.Expect(ProcessState::kCheckpointed));
    if (const absl::Status restored = process.Restore(nullptr); !restored.ok()) {
      const absl::Status still = process.Expect(ProcessState::kCheckpointed);
      return Error(restored.code(), restored.message(), "; ",
                   still.ok() ? "it is still suspended, and if that was to a URL, give it here too"
                              : still.message());
    }
  }
  return process.Unlock();
}

absl::StatusOr<Report> SuspendProcessTo(pid_t pid, const Url& url, absl::Duration lock_timeout,
                                        const SuspendOptions& options) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, true));
  RETURN_IF_ERROR(process.Expect(ProcessState::kRunning));
  ASSIGN_OR_RETURN(std::string identity, process.Identity());
  Gpus gpus;
  ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
  std::string spent;
  if (const auto last = FindImage(store, process); last.ok()) spent = last->summary().id();
  ASSIGN_OR_RETURN(const uint64_t most, OpenGpusOf(process, store.context(), gpus));
  ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, store.OpenSave(most + identity.size()));

  RETURN_IF_ERROR(process.Lock(lock_timeout));
  if (const absl::Status open = save->CheckOpen(); !open.ok()) return LetRun(process, open);
  CudaProcess::Storage* storage = nullptr;
  RETURN_IF_ERROR(CheckpointOrLetRun(process, &storage));
  const absl::StatusOr<Regions> regions = RegionsOf(*storage, gpus);
  if (!regions.ok()) return Lost(process, regions.status().message());
  const State state = StateOf(*regions, identity);
  absl::StatusOr<Report> report = store.SaveAndPin(*save, state);
  if (!report.ok()) {
    const absl::Status undone = UndoCheckpoint(process, *storage, gpus);
    if (undone.ok()) return LetRun(process, report.status());
    if (!absl::IsResourceExhausted(undone)) {
      return Lost(process,
                  absl::StrCat(report.status().message(), "; and then ", undone.message()));
    }
    Url next = url;
    next.step.reset();  // The failed save may have taken its step.
    ASSIGN_OR_RETURN(report, SaveUntilDone(process, next, options, state, report.status()));
  }
  if (const absl::Status completed = process.Complete(*storage); !completed.ok()) {
    return Lost(process, absl::StrCat(completed.message(), "; its GPU memory is pinned as step ",
                                      report->step));
  }
  if (!spent.empty()) store.RemoveUnlessPinned(spent);
  return report;
}

absl::StatusOr<Report> ResumeProcessFrom(pid_t pid, const Url& url, const SuspendOptions& options) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, true));
  // An earlier resume may have got that far, and have left anything in its memory.
  const bool locked = process.Expect(ProcessState::kLocked).ok();
  if (!locked) RETURN_IF_ERROR(process.Expect(ProcessState::kCheckpointed));
  ASSIGN_OR_RETURN(std::string identity, process.Identity());
  Gpus gpus;
  ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
  ASSIGN_OR_RETURN(const Image image, FindCurrentImage(store, process, url.step));
  for (const auto& [uuid, bytes] : image.sizes) {
    RETURN_IF_ERROR(AddGpu(uuid, store.context(), v1::Request::GET, gpus));
  }
  if (locked) RETURN_IF_ERROR(DropMemory(process));
  for (const auto& [uuid, bytes] : image.sizes) {
    if (const uint64_t free = gpus[uuid]->FreeBytes(); free < bytes) {
      return Error(Code::kResourceExhausted, process.name(), " is still suspended: it needs ",
                   FormatBytes(bytes), " on ", uuid, ", which has ", FormatBytes(free), " free");
    }
  }

  CudaProcess::Storage* storage = nullptr;
  RETURN_IF_ERROR(process.Restore(&storage));
  const absl::StatusOr<Regions> regions = RegionsOf(*storage, gpus);
  absl::StatusOr<Report> report =
      regions.ok()
          ? image.checkpoint->Restore(StateOf(*regions, identity), {.progress = options.progress})
          : regions.status();
  if (!report.ok()) {
    const absl::Status undone = UndoRestore(process, *storage);
    if (undone.ok()) return Annotate(report.status(), process.name() + " is still suspended");
    return Error(Code::kInternal, process.name(),
                 " lacks its memory, so resume it only with this URL: ", report.status().message(),
                 "; and then ", undone.message());
  }
  if (const absl::Status completed = process.Complete(*storage); !completed.ok()) {
    return Lost(process, completed.message());
  }
  if (!options.keep)
    store.Unpin(report->step);  // First, since the pin says that it has not run yet.
  RETURN_IF_ERROR(process.Unlock());
  return report;
}

}  // namespace ckptd::client
