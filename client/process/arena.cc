#include "client/process/arena.h"

#include <unistd.h>

#include "absl/strings/str_format.h"
#include "client/memory/nvml.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/rdma/rdma_cm.h"
#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<std::shared_ptr<Arena>> Arena::Create(int ordinal) {
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(ordinal));
  ASSIGN_OR_RETURN(const std::vector<GpuFacts> gpus, DescribeGpus());
  return std::shared_ptr<Arena>(new Arena(ordinal, gpus[ordinal].uuid, std::move(device)));
}

Arena::~Arena() {
  if (!suspension_) device_->AwaitIdle(absl::InfiniteDuration()).IgnoreError();
  for (const auto& [data, allocation] : allocations_) Release(allocation).IgnoreError();
}

bool Arena::suspended() const {
  const absl::MutexLock lock(&mutex_);
  return suspension_.has_value();
}

absl::StatusOr<std::byte*> Arena::Allocate(uint64_t bytes, bool discard) {
  if (bytes == 0 || bytes > kMaxTensorBytes) {
    return Error(Code::kInvalidArgument, "cannot allocate ", bytes, " bytes");
  }
  const absl::MutexLock lock(&mutex_);
  if (suspension_) return absl::AlreadyExistsError("the arena is suspended; resume it first");
  ASSIGN_OR_RETURN(const std::span<std::byte> range, device_->Reserve(bytes));
  if (absl::Status mapped = device_->Map(range); !mapped.ok()) {
    device_->Unreserve(range);
    return mapped;
  }
  allocations_.emplace(range.data(), Allocation{range, bytes, discard});
  return range.data();
}

absl::Status Arena::Release(const Allocation& allocation) {
  if (allocation.mapped) RETURN_IF_ERROR(device_->Unmap(allocation.range));
  device_->Unreserve(allocation.range);
  return absl::OkStatus();
}

absl::Status Arena::Free(std::byte* data) {
  const absl::MutexLock lock(&mutex_);
  const auto found = allocations_.find(data);
  if (found == allocations_.end()) {
    return absl::InvalidArgumentError("the pointer is not one that this arena has allocated");
  }
  if (found->second.mapped) RETURN_IF_ERROR(device_->AwaitIdle(absl::InfiniteDuration()));
  RETURN_IF_ERROR(Release(found->second));
  allocations_.erase(found);
  return absl::OkStatus();
}

State Arena::Kept() const {
  State state;
  for (const auto& [data, allocation] : allocations_) {
    if (!allocation.discard)
      AddBytes(state, absl::StrFormat("arena/%p", data), {data, allocation.bytes});
  }
  return state;
}

absl::Status Arena::UnmapAll() {
  absl::Status status;
  for (auto& [data, allocation] : allocations_) {
    if (!allocation.mapped) continue;
    const absl::Status unmapped = device_->Unmap(allocation.range);
    allocation.mapped = !unmapped.ok();
    status.Update(unmapped);
  }
  return status;
}

absl::StatusOr<Report> Arena::SaveContents(const Url& url, const SuspendOptions& options) {
  ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
  RETURN_IF_ERROR(device_->AwaitIdle(options.run.timeout));
  const State state = Kept();
  ASSIGN_OR_RETURN(const std::string before, store.Fingerprint(state));
  ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, store.OpenSave(0));
  ASSIGN_OR_RETURN(Report report, store.SaveAndPin(*save, state));

  absl::Status unchanged = [&] {
    RETURN_IF_ERROR(device_->AwaitIdle(options.run.timeout));
    ASSIGN_OR_RETURN(const std::string after, store.Fingerprint(state));
    if (after == before) return absl::OkStatus();
    return absl::AbortedError("the arena changed while it was saved; stop all work on it first");
  }();
  if (!unchanged.ok()) {
    store.Unpin(report.step);
    store.RemoveUnlessPinned(report.id);
    return unchanged;
  }
  if (!spent_.empty()) store.RemoveUnlessPinned(std::exchange(spent_, {}));
  return report;
}

absl::StatusOr<Report> Arena::Suspend(absl::string_view url, const SuspendOptions& options) {
  const absl::Time start = SteadyNow();
  ASSIGN_OR_RETURN(const Url parsed, ParseUrl(url));
  const absl::MutexLock lock(&mutex_);
  if (suspension_) {
    return Error(Code::kAlreadyExists, "the arena is already suspended, to ",
                 suspension_->url.ToString());
  }
  ASSIGN_OR_RETURN(Report report, SaveContents(parsed, options));
  CloseRdmaDevices();
  suspension_ = {parsed, report.id, options.run.credentials};
  suspension_->url.step = report.step;
  RETURN_IF_ERROR(Annotate(UnmapAll(), "the arena is saved and only partly unmapped; resume it"));

  for (const auto& [data, allocation] : allocations_) {
    if (allocation.discard) report.bytes_discarded += allocation.bytes;
  }
  const std::map<std::string, uint64_t> left = GpuBytesOf(getpid());
  report.bytes_outside = left.contains(uuid_) ? left.at(uuid_) : device_->UsedBytes();
  report.duration = SteadyNow() - start;
  return report;
}

absl::StatusOr<Report> Arena::Refill(const SuspendOptions& options) {
  ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(suspension_->url, options));
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, store.Find(suspension_->id));
  uint64_t discarded = 0;
  for (auto& [data, allocation] : allocations_) {
    if (!allocation.mapped) RETURN_IF_ERROR(device_->Map(allocation.range));
    allocation.mapped = true;
    if (!allocation.discard) continue;
    RETURN_IF_ERROR(device_->Zero(allocation.range));
    discarded += allocation.bytes;
  }
  // It has more than the arena if some was freed meanwhile.
  ASSIGN_OR_RETURN(Report report,
                   checkpoint->Restore(Kept(), {.strict = false, .progress = options.progress}));
  RETURN_IF_ERROR(device_->AwaitIdle(options.run.timeout));
  if (!options.keep) store.Unpin(report.step);
  report.unread.clear();
  report.bytes_discarded = discarded;
  return report;
}

absl::StatusOr<Report> Arena::Resume(SuspendOptions options) {
  const absl::Time start = SteadyNow();
  const absl::MutexLock lock(&mutex_);
  if (!suspension_) return absl::AlreadyExistsError("the arena is not suspended");
  if (options.run.credentials == CredentialFiles())
    options.run.credentials = suspension_->credentials;
  absl::StatusOr<Report> report = Refill(options);
  CloseRdmaDevices();
  if (!report.ok()) {
    device_->AwaitIdle(options.run.timeout).IgnoreError();
    UnmapAll().IgnoreError();
    return Annotate(report.status(),
                    "the arena is still suspended, to " + suspension_->url.ToString());
  }
  if (!options.keep) spent_ = suspension_->id;
  suspension_.reset();
  report->duration = SteadyNow() - start;
  return report;
}

}  // namespace ckptd::client
