#include "client/plan/capture_plan.h"

#include <algorithm>

namespace ckptd::client {

std::vector<CopyTarget> PlanCapture(std::span<const Candidate> candidates, Budgets budgets) {
  std::vector<CopyTarget> places(candidates.size(), CopyTarget::kInPlace);
  uint64_t host = budgets.host.value_or(kDefaultHostBudget);
  const auto take = [](uint64_t& budget, const Candidate& candidate) {
    const uint64_t room = RoundUp(candidate.bytes, kPieceAlignment);
    const bool fits = room <= budget;
    if (fits) budget -= room;
    return fits;
  };
  for (const bool must : {true, false}) {
    for (size_t i = 0; i < candidates.size(); ++i) {
      const Candidate& candidate = candidates[i];
      if (candidate.must_copy != must) continue;
      if (candidate.gpu && take(budgets.gpus[*candidate.gpu], candidate)) {
        places[i] = CopyTarget::kGpu;
      } else if (must) {
        if (!take(host, candidate)) host = 0;
        places[i] = CopyTarget::kHost;
      }
    }
  }

  std::vector<CopyTarget> with_host = places;
  bool worth_it = !budgets.gpus.empty();
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (places[i] != CopyTarget::kInPlace) continue;
    if (take(host, candidates[i])) with_host[i] = CopyTarget::kHost;
    worth_it =
        worth_it && with_host[i] == CopyTarget::kHost && !(candidates[i].gpu && budgets.direct);
  }
  return budgets.host || worth_it ? with_host : places;
}

}  // namespace ckptd::client
