#include "client/process/suspend_store.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "common/log.h"
#include "common/status.h"

namespace ckptd::client {

void AddBytes(State& state, const std::string& name, std::span<std::byte> bytes,
              uint64_t shard_bytes) {
  for (uint64_t at = 0; at < bytes.size(); at += shard_bytes) {
    auto shard = std::make_shared<v1::Shard>();
    shard->set_name(name);
    shard->set_dtype("U8");
    shard->add_shape(static_cast<int64_t>(bytes.size()));
    shard->add_offset(static_cast<int64_t>(at));
    shard->add_size(static_cast<int64_t>(std::min(shard_bytes, bytes.size() - at)));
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
  RETURN_IF_ERROR(Pin(*report));
  return report;
}

absl::StatusOr<Report> SuspendStore::SaveWithOthers(const State& state) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<Save> save,
                   Save::Start(run_->context(), 0, state, options_));
  return save->AwaitDurable(absl::InfiniteDuration());
}

absl::Status SuspendStore::Pin(const Report& saved) const {
  // A pin goes by step, and another client may have removed or replaced that since the commit.
  absl::Status pinned = run_->Pin(saved.step, true);
  if (pinned.ok()) pinned = Find(saved.id).status();
  if (absl::IsNotFound(pinned))
    return Error(Code::kAborted, "step ", saved.step, " was removed before it could be pinned");
  if (!pinned.ok()) Unpin(saved.step);
  return pinned;
}

absl::StatusOr<std::string> SuspendStore::Fingerprint(const State& state) const {
  MemoryLocator locator(context().memories);
  std::deque<Region> regions;
  std::map<Memory*, std::vector<Span>> by_gpu;
  for (const View& view : state) {
    const Region& region = regions.emplace_back(view.Whole());
    ASSIGN_OR_RETURN(Memory* const memory, locator.Locate(view, region));
    by_gpu[memory].push_back(Span::Whole(region));
  }
  std::string fingerprint;
  for (auto& [memory, spans] : by_gpu) {
    const uint64_t blocks = CountBlocks(spans);
    ASSIGN_OR_RETURN(const std::unique_ptr<Hashing> hashing,
                     memory->StartHashing(std::move(spans), nullptr));
    ASSIGN_OR_RETURN(const std::span<const Digest> digests,
                     hashing->Await(blocks, context().options.timeout));
    if (digests.size() < blocks)
      return absl::AbortedError("the GPU did not hash its memory in time");
    fingerprint += AsBytes(ShardDigest(digests));
  }
  return fingerprint;
}

Url SuspendStore::UrlAt(int64_t step) const {
  Url url = context().url;
  url.step = step;
  return url;
}

absl::StatusOr<int64_t> SuspendStore::NextStep() const {
  int64_t latest = -1;
  RETURN_IF_ERROR(List(context(), false, [&](const v1::Checkpoint& one) {
    latest = std::max(latest, one.summary().step());
  }));
  return latest < INT64_MAX ? latest + 1 : latest;
}

absl::StatusOr<int64_t> SuspendStore::StepOf(const std::string& id) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> found, Find(id));
  return found->info().summary().step();
}

void SuspendStore::Unpin(const std::string& id) const {
  const absl::StatusOr<std::unique_ptr<Checkpoint>> found = Find(id);
  if (found.ok() && (*found)->info().pinned()) Unpin((*found)->info().summary().step());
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
