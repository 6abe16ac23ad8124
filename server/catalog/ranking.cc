#include "server/catalog/ranking.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ckptd::server {

std::vector<const Record*> BestFirst(const Steps& steps, const v1::KeepRules& rules) {
  const auto badness = [&](const Record* record) {
    const auto& metrics = record->summary.metrics();
    const auto metric = std::ranges::find(metrics, rules.metric(), &v1::Metric::name);
    if (metric == metrics.end()) return std::numeric_limits<double>::quiet_NaN();
    return rules.highest() ? -metric->value() : metric->value();
  };
  std::vector<const Record*> ranked;
  if (rules.best() == 0) return ranked;
  for (const auto& [step, record] : steps) {
    if (!std::isnan(badness(&record))) ranked.push_back(&record);
  }
  std::ranges::stable_sort(ranked, {}, badness);
  return ranked;
}

}  // namespace ckptd::server
