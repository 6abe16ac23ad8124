#include "client/plan/coverage.h"

#include <algorithm>

namespace ckptd::client {

void Coverage::Add(std::span<const Span> spans) {
  for (const Span& span : spans) {
    auto& ranges = landed_[span.region];
    Range joined{span.offset, span.offset + span.length};
    auto* const first = std::ranges::lower_bound(ranges, joined.begin, {}, &Range::end);
    auto* const last = std::ranges::upper_bound(ranges, joined.end, {}, &Range::begin);
    if (first != last) {
      joined = {std::min(joined.begin, first->begin), std::max(joined.end, std::prev(last)->end)};
    }
    ranges.insert(ranges.erase(first, last), joined);
  }
}

absl::InlinedVector<Span, 1> Coverage::Missing(const Region* region, uint64_t bytes) const {
  absl::InlinedVector<Span, 1> missing;
  uint64_t reached = 0;

  if (const auto found = landed_.find(region); found != landed_.end()) {
    for (const Range& range : found->second) {
      if (range.begin > reached) missing.push_back({region, reached, range.begin - reached});
      reached = range.end;
    }
  }
  if (reached < bytes) missing.push_back({region, reached, bytes - reached});
  return missing;
}

}  // namespace ckptd::client
