#include "common/layout/ranges.h"

#include <algorithm>

#include "common/limits.h"

namespace ckptd {

Ranges GapsAround(std::vector<Range> used, uint64_t length) {
  constexpr uint64_t kSmallestGap = 256 * kKiB;
  used.push_back({length, length});
  std::ranges::sort(used, {}, &Range::begin);
  Ranges gaps;
  uint64_t reached = 0;
  for (const Range& range : used) {
    const uint64_t begin = RoundDown(range.begin, kDiskAlignment);
    if (begin >= reached + kSmallestGap) gaps.push_back({reached, begin});
    reached = std::max(reached, RoundUp(range.end, kDiskAlignment));
  }
  return gaps;
}

Ranges InBoth(const Ranges& a, const Ranges& b) {
  Ranges both;
  for (auto one = a.begin(), other = b.begin(); one != a.end() && other != b.end();) {
    const Range shared{std::max(one->begin, other->begin), std::min(one->end, other->end)};
    if (shared.begin < shared.end) both.push_back(shared);
    ++(one->end < other->end ? one : other);
  }
  return both;
}

Ranges Without(const Ranges& all, const Ranges& some) {
  Ranges others = {{0, UINT64_MAX}};
  for (const Range& range : some) {
    others.back().end = range.begin;
    others.push_back({range.end, UINT64_MAX});
  }
  return InBoth(all, others);
}

}  // namespace ckptd
