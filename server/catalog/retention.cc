#include "server/catalog/retention.h"

#include <cstdint>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"
#include "server/catalog/ranking.h"
#include "server/catalog/steps.h"

namespace ckptd::server {
namespace {

// A suspect one is kept too, and does not count.
void KeepFirst(const std::vector<const Record*>& records, int64_t count, std::set<int64_t>& kept) {
  for (const Record* record : records) {
    if (count <= 0) return;
    kept.insert(record->summary.step());
    count -= IsSuspect(*record) ? 0 : 1;
  }
}

}  // namespace

std::vector<Removal> Expired(const Steps& steps) {
  const Record* latest = LatestUndamaged(steps);
  std::vector<Removal> expired;
  if (latest == nullptr || latest->keep_last == 0) return expired;
  const v1::KeepRules& rules = latest->summary.keep();
  std::vector<const Record*> newest_first;
  newest_first.reserve(steps.size());
  for (const auto& [step, record] : std::views::reverse(steps)) newest_first.push_back(&record);
  std::set<int64_t> kept;
  KeepFirst(newest_first, latest->keep_last, kept);
  KeepFirst(BestFirst(steps, rules), rules.best(), kept);

  for (const auto& [step, record] : steps) {
    if (record.pinned || kept.contains(step) || (rules.every() > 0 && step % rules.every() == 0))
      continue;
    expired.push_back({WithRun(record.summary, latest->summary.run()), WriterOf(latest->summary),
                       absl::StrCat("retention, since step ", latest->summary.step(),
                                    " has keep_last=", latest->keep_last)});
  }
  return expired;
}

}  // namespace ckptd::server
