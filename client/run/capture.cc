#include "client/run/capture.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/status.h"

namespace ckptd::client {

absl::Status Capture::Start(std::span<CaptureSource* const> sources, const CaptureOptions& options,
                            bool direct, const std::function<CopyPlace(Memory& gpu)>& place_on,
                            Memory& host, void* stream) {
  Budgets budgets{.host = options.host_budget, .direct = direct};
  std::map<Memory*, size_t> gpus;
  std::vector<Candidate> candidates;
  for (const CaptureSource* source : sources) {
    Candidate& candidate = candidates.emplace_back(
        Candidate{.bytes = source->region.pattern.bytes(), .must_copy = source->must_copy});
    if (source->memory->on_host()) continue;
    const auto [at, added] = gpus.try_emplace(source->memory, gpus.size());
    candidate.gpu = at->second;
    if (!added) continue;
    budgets.gpus.push_back(options.gpu_budget ? *options.gpu_budget
                                              : source->memory->Spare(options.gpu_headroom));
  }

  // A copy of only a part ends no wait. Made later, it holds just what the server needs,
  // compressed.
  LateBudgets late{.host = !options.host_budget};
  const bool puts_off =
      !options.gpu_budget && options.host_budget.value_or(0) == 0 &&
      std::ranges::count(PlanCapture(candidates, budgets), CopyTarget::kInPlace) > 0;
  for (const auto& [gpu, index] : gpus) {
    uint64_t now = 0;
    for (size_t i = 0; puts_off && i < candidates.size(); ++i) {
      if (candidates[i].gpu == index && candidates[i].must_copy)
        now += RoundUp(candidates[i].bytes, kPieceAlignment);
    }
    const uint64_t later = puts_off ? budgets.gpus[index] - std::min(budgets.gpus[index], now) : 0;
    budgets.gpus[index] -= later;
    late.gpus.push_back({gpu, later, later > 0 ? place_on(*gpu) : CopyPlace::kGpu});
  }

  // Where the room turns out not to be there, plan again without it.
  const auto copy = [&](Memory* memory, CopyTarget target) {
    const std::vector<CopyTarget> places = PlanCapture(candidates, budgets);
    std::vector<CaptureSource*> chosen;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i]->memory == memory && places[i] == target) chosen.push_back(sources[i]);
    }
    if (chosen.empty()) return absl::OkStatus();
    return Copy(chosen, target == CopyTarget::kHost ? CopyPlace::kHost : place_on(*memory), host,
                stream);
  };
  std::vector<Memory*> memories = {&host};
  for (const auto& [gpu, index] : gpus) {
    memories.push_back(gpu);
    const absl::Status copied = copy(gpu, CopyTarget::kGpu);
    if (!absl::IsResourceExhausted(copied)) RETURN_IF_ERROR(copied);
    if (!copied.ok()) budgets.gpus[index] = 0;
  }
  for (Memory* memory : memories) {
    absl::Status copied = copy(memory, CopyTarget::kHost);
    if (absl::IsResourceExhausted(copied)) {
      budgets.host = 0;
      copied = copy(memory, CopyTarget::kHost);
    }
    if (absl::IsResourceExhausted(copied)) return absl::InternalError(copied.message());
    RETURN_IF_ERROR(copied);
  }
  if (!gpus.empty() && (late.host || puts_off)) late_budgets_ = std::move(late);
  return absl::OkStatus();
}

absl::Status Capture::Copy(std::span<CaptureSource* const> sources, CopyPlace place, Memory& host,
                           void* stream) {
  const CopyTarget target = place == CopyPlace::kHost ? CopyTarget::kHost : CopyTarget::kGpu;
  std::vector<Span> spans;
  for (const CaptureSource* source : sources) spans.push_back(Span::Whole(source->region));
  Memory* from = sources[0]->memory;
  ASSIGN_OR_RETURN(std::unique_ptr<Snapshot> snapshot, from->StartCopying(spans, place, stream));
  Memory* to = target == CopyTarget::kHost ? &host : from;
  const std::vector<uint64_t> offsets = SnapshotOffsets(spans);
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i]->target = target;
    sources[i]->copy_memory = to;
    sources[i]->copy = {snapshot->data() + offsets[i], {.run = spans[i].length}};
  }
  memory_ranges_.by_memory[to].emplace_back(snapshot->data(), offsets.back());
  snapshots_.push_back(std::move(snapshot));
  return absl::OkStatus();
}

absl::StatusOr<bool> Capture::Await(absl::Duration limit) {
  for (const std::unique_ptr<Snapshot>& snapshot : snapshots_) {
    ASSIGN_OR_RETURN(const bool made, snapshot->Await(limit));
    if (!made) return false;
  }
  return true;
}

}  // namespace ckptd::client
