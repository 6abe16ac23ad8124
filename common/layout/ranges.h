// Sets of bytes within a file or a shard.
#ifndef CKPTD_COMMON_LAYOUT_RANGES_H_
#define CKPTD_COMMON_LAYOUT_RANGES_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace ckptd {

struct Range {
  uint64_t begin;
  uint64_t end;

  uint64_t length() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Ascending, and apart from each other.
using Ranges = std::vector<Range>;

// What `used`, in any order, leaves of a file: the gaps that are aligned, and worth freeing.
Ranges GapsAround(std::vector<Range> used, uint64_t length);
Ranges InBoth(const Ranges& a, const Ranges& b);
Ranges Without(const Ranges& all, const Ranges& some);

// Sorts things by their ranges, and visits each run of them that overlap, or a thing alone.
template <typename Thing, typename Visit>
void ForEachOverlap(std::vector<std::pair<Range, Thing>>& things, Visit visit) {
  std::ranges::stable_sort(things, {}, [](const auto& one) { return one.first.begin; });
  for (auto first = things.begin(); first != things.end();) {
    auto next = first + 1;
    for (uint64_t end = first->first.end; next != things.end() && next->first.begin < end; ++next)
      end = std::max(end, next->first.end);
    visit(std::span(std::exchange(first, next), next));
  }
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_RANGES_H_
