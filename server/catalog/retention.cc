#include "server/catalog/retention.h"

#include <algorithm>
#include <cstdint>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "server/catalog/steps.h"

namespace ckptd::server {

std::vector<Removal> Expired(const Steps& steps) {
  const Record* latest = LatestUndamaged(steps);
  std::vector<Removal> expired;
  if (latest == nullptr || latest->keep_last == 0) return expired;
  int64_t kept = 0;
  for (const auto& [step, record] : std::views::reverse(steps)) {
    if (kept < latest->keep_last) {
      kept += IsSuspect(record) ? 0 : 1;
    } else if (!record.pinned) {
      expired.push_back({WithRun(record.summary, latest->summary.run()), WriterOf(latest->summary),
                         absl::StrCat("retention, since step ", latest->summary.step(),
                                      " has keep_last=", latest->keep_last)});
    }
  }
  std::ranges::reverse(expired);
  return expired;
}

}  // namespace ckptd::server
