#include "client/process/suspend.h"

#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/process/cuda_process.h"
#include "client/process/mapped_memory.h"
#include "client/process/nvml.h"
#include "common/log.h"
#include "common/shard.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

using ProcessState = CudaProcess::State;
using Sizes = std::map<std::string, uint64_t>;  // By the GPU's UUID.

constexpr char kOwner[] = "process";  // Has the process's identity.
constexpr char kGpuPrefix[] = "gpu/";
constexpr uint64_t kLongestIdentity = 256;

State StateOf(const Regions& regions, std::string& identity) {
  State state;
  for (const auto& [uuid, region] : regions) AddBytes(state, kGpuPrefix + uuid, region);
  AddBytes(state, kOwner, std::as_writable_bytes(std::span(identity)));
  return state;
}

// Fails unless the checkpoint is of this process.
absl::StatusOr<Sizes> SizesIn(Checkpoint& checkpoint, const CudaProcess& process) {
  ASSIGN_OR_RETURN(const std::string identity, process.Identity());
  ASSIGN_OR_RETURN(const Listing* entries, checkpoint.Entries());
  const std::string step = absl::StrCat("step ", checkpoint.info().summary().step());
  const std::span<const Listing::Stored> owner = entries->Named(kOwner);
  if (owner.empty() || EntryBytes(owner[0].shard) > kLongestIdentity) {
    return Error(Code::kFailedPrecondition, step, " was not made by `ckpt suspend`");
  }
  std::string stored(EntryBytes(owner[0].shard), '\0');
  RETURN_IF_ERROR(checkpoint.Restore(StateOf({}, stored), {.strict = false}).status());
  if (stored != identity) {
    return Error(Code::kFailedPrecondition, step, " is of another process than ", process.name(),
                 ": it has ", Quote(stored), ", not ", Quote(identity));
  }
  Sizes sizes;
  for (const Listing::Stored& entry : entries->all()) {
    absl::string_view name = entry.shard.name();
    if (absl::ConsumePrefix(&name, kGpuPrefix)) sizes[std::string(name)] = EntryBytes(entry.shard);
  }
  return sizes;
}

// Opens the GPUs that the process uses, and returns how much it has on them at most.
absl::StatusOr<uint64_t> OpenGpusOf(const CudaProcess& process, Context& context, Gpus& gpus) {
  Sizes sizes = GpuBytesOf(process.pid());
  const bool known = !sizes.empty();
  if (!known) {
    ASSIGN_OR_RETURN(const std::vector<std::string> visible, GpuUuids());
    for (const std::string& uuid : visible) sizes[uuid] = 0;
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

absl::Status LockAndCheckpoint(const CudaProcess& process, absl::Duration lock_timeout,
                               CudaProcess::Storage** storage) {
  RETURN_IF_ERROR(process.Lock(lock_timeout));
  const absl::Status checkpointed = process.Checkpoint(storage);
  return checkpointed.ok() ? checkpointed : LetRun(process, checkpointed);
}

// Giving up would lose the process, so this ends only when the save works or the process is gone.
absl::StatusOr<Report> Insist(const CudaProcess& process, const Url& url, ParkingOptions options,
                              const State& state, absl::Status why) {
  options.progress = {};
  while (process.Expect(ProcessState::kCheckpointing).ok()) {
    Log(Level::kWarning, "ckpt: ", why.message(), "; trying again, since ", process.name(),
        " cannot be put back without host memory, and would be lost");
    absl::SleepFor(absl::Seconds(1));
    const auto once = [&]() -> absl::StatusOr<Report> {
      ASSIGN_OR_RETURN(const Parking parking, Parking::Open(url, options));
      ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, parking.OpenSave(0));
      return parking.Park(*save, state);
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
  return LockAndCheckpoint(process, lock_timeout, nullptr);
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
                                        const ParkingOptions& options) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, true));
  RETURN_IF_ERROR(process.Expect(ProcessState::kRunning));
  ASSIGN_OR_RETURN(std::string identity, process.Identity());
  Gpus gpus;
  ASSIGN_OR_RETURN(const Parking parking, Parking::Open(url, options));
  std::string spent;
  if (const auto last = parking.Find(); last.ok() && SizesIn(**last, process).ok()) {
    spent = (*last)->info().summary().id();
  }
  ASSIGN_OR_RETURN(const uint64_t most, OpenGpusOf(process, parking.context(), gpus));
  ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, parking.OpenSave(most + identity.size()));

  CudaProcess::Storage* storage = nullptr;
  RETURN_IF_ERROR(LockAndCheckpoint(process, lock_timeout, &storage));
  ASSIGN_OR_RETURN(const Regions regions, RegionsOf(*storage, gpus));
  const State state = StateOf(regions, identity);
  absl::StatusOr<Report> report = parking.Park(*save, state);
  if (!report.ok()) {
    const absl::Status undone = UndoCheckpoint(process, *storage, gpus);
    if (undone.ok()) return LetRun(process, report.status());
    if (!absl::IsResourceExhausted(undone)) {
      return Error(Code::kInternal, process.name(), " is lost: ", report.status().message(),
                   "; and then ", undone.message());
    }
    Url next = url;
    next.step.reset();  // The failed save may have taken its step.
    ASSIGN_OR_RETURN(report, Insist(process, next, options, state, report.status()));
  }
  RETURN_IF_ERROR(process.Complete(*storage));
  if (!spent.empty()) parking.RemoveUnlessPinned(spent);
  return report;
}

absl::StatusOr<Report> ResumeProcessFrom(pid_t pid, const Url& url, const ParkingOptions& options) {
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, true));
  RETURN_IF_ERROR(process.Expect(ProcessState::kCheckpointed));
  ASSIGN_OR_RETURN(std::string identity, process.Identity());
  Gpus gpus;
  ASSIGN_OR_RETURN(const Parking parking, Parking::Open(url, options));
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, parking.Find());
  ASSIGN_OR_RETURN(const Sizes sizes, SizesIn(*checkpoint, process));
  const int64_t step = checkpoint->info().summary().step();
  if (!checkpoint->info().pinned()) {
    return Error(Code::kFailedPrecondition, "step ", step, " is not pinned, so ", process.name(),
                 " has run since it was made; pin it if that is not so");
  }
  for (const auto& [uuid, bytes] : sizes) {
    RETURN_IF_ERROR(AddGpu(uuid, parking.context(), v1::Request::GET, gpus));
    if (const uint64_t free = gpus[uuid]->FreeBytes(); free < bytes) {
      return Error(Code::kResourceExhausted, process.name(), " is still suspended: it needs ",
                   FormatBytes(bytes), " on ", uuid, ", which has ", FormatBytes(free), " free");
    }
  }

  CudaProcess::Storage* storage = nullptr;
  RETURN_IF_ERROR(process.Restore(&storage));
  const absl::StatusOr<Regions> regions = RegionsOf(*storage, gpus);
  const absl::StatusOr<Report> report =
      regions.ok()
          ? checkpoint->Restore(StateOf(*regions, identity), {.progress = options.progress})
          : regions.status();
  if (!report.ok()) {
    const absl::Status undone = UndoRestore(process, *storage);
    if (undone.ok()) return Annotate(report.status(), process.name() + " is still suspended");
    return Error(Code::kInternal, process.name(),
                 " lacks its memory, and must not be unlocked: ", report.status().message(),
                 "; and then ", undone.message());
  }
  RETURN_IF_ERROR(process.Complete(*storage));
  RETURN_IF_ERROR(process.Unlock());
  if (!options.keep) parking.Unpin(step);
  return report;
}

}  // namespace ckptd::client
