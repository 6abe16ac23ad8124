#include "client/process/suspend_store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/limits.h"
#include "common/log.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr uint64_t kShardBytes = 32 * kMiB;

}  // namespace

void AddBytes(State& state, const std::string& name, std::span<std::byte> bytes) {
  for (uint64_t at = 0; at < bytes.size(); at += kShardBytes) {
    auto shard = std::make_shared<v1::Shard>();
    shard->set_name(name);
    shard->set_dtype("U8");
    shard->add_shape(static_cast<int64_t>(bytes.size()));
    shard->add_offset(static_cast<int64_t>(at));
    shard->add_size(static_cast<int64_t>(std::min(kShardBytes, bytes.size() - at)));
    View& view = state.emplace_back();
    view.shard = std::move(shard);
    view.data = &bytes[at];
  }
}

SuspendStore::SuspendStore(std::unique_ptr<Run> run, std::optional<int64_t> step, Progress progress)
    : run_(std::move(run)),
      options_{.step = step,
               .progress = std::move(progress),
               .capture = {.gpu_budget = 0, .host_budget = 0}} {}

absl::StatusOr<SuspendStore> SuspendStore::Open(Url url, const SuspendOptions& options) {
  const std::optional<int64_t> step = std::exchange(url.step, std::nullopt);
  ASSIGN_OR_RETURN(std::unique_ptr<Run> run, Run::Open(url.ToString(), options.run));
  return SuspendStore(std::move(run), step, options.progress);
}

absl::StatusOr<std::unique_ptr<Save>> SuspendStore::OpenSave(uint64_t reserve) const {
  SaveOptions options = options_;
  options.reserve = reserve;
  return Save::Open(run_->context(), options);
}

absl::StatusOr<Report> SuspendStore::SaveAndPin(Save& save, const State& state) const {
  RETURN_IF_ERROR(save.Send(state, options_));
  absl::StatusOr<Report> report = save.AwaitDurable(absl::InfiniteDuration());
  if (absl::IsAlreadyExists(report.status())) {
    return Error(Code::kAlreadyExists, "another client took step ", save.step(),
                 " meanwhile; give each process and each arena a run of its own");
  }
  RETURN_IF_ERROR(report.status());
  // A pin goes by step, and another client may have removed or replaced that since the commit.
  absl::Status pinned = run_->Pin(report->step, true);
  if (pinned.ok()) pinned = Find(report->id).status();
  if (pinned.ok()) return report;
  if (absl::IsNotFound(pinned)) {
    return Error(Code::kAborted, "step ", report->step, " was removed before it could be pinned");
  }
  Unpin(report->step);
  return pinned;
}

absl::StatusOr<std::unique_ptr<Checkpoint>> SuspendStore::Find() const {
  v1::FindRequest request;
  if (options_.step) request.set_step(*options_.step);
  return Checkpoint::Find(run_->context(), std::move(request));
}

absl::StatusOr<std::unique_ptr<Checkpoint>> SuspendStore::Find(const std::string& id) const {
  v1::FindRequest request;
  request.set_id(id);
  return Checkpoint::Find(run_->context(), std::move(request));
}

void SuspendStore::Unpin(int64_t step) const {
  if (const absl::Status status = run_->Pin(step, false); !status.ok()) {
    Log(Level::kWarning, "ckpt: step ", step, " is still pinned: ", status.message());
  }
}

void SuspendStore::RemoveUnlessPinned(const std::string& id) const {
  int64_t step = 0;
  {
    const absl::StatusOr<std::unique_ptr<Checkpoint>> found = Find(id);
    if (!found.ok() || (*found)->info().pinned()) return;
    step = (*found)->info().summary().step();
  }
  if (const absl::Status status = run_->Remove(step).status(); !status.ok()) {
    Log(Level::kWarning, "ckpt: step ", step, " was not removed: ", status.message());
  }
}

}  // namespace ckptd::client
