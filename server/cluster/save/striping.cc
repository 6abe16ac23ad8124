// The nodes' shares, each at most 1, are laid end to end from 0 to the number of copies. For any t
// below 1, the nodes at t, t + 1 and so on are then distinct. Each range of t that gives the same
// nodes is a stripe.
#include "server/cluster/save/striping.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <utility>

namespace ckptd::server {

std::vector<StripePlan> PlanStripes(const std::map<std::string, uint64_t>& free_bytes,
                                    uint32_t replicas, uint64_t seed) {
  constexpr uint64_t kOne = 1 << 20;
  std::vector<std::pair<uint64_t, std::string>> writers;
  long double total = 0;
  for (const auto& [node, free] : free_bytes) {
    total += writers.emplace_back(std::max<uint64_t>(free, 1), node).first;
  }
  std::ranges::sort(writers, std::greater());
  uint64_t left = replicas * kOne;
  for (auto& [share, node] : writers) {
    const uint64_t free = share;
    share = std::min({kOne, left, static_cast<uint64_t>(std::ceil(left * (free / total)))});
    left -= share;
    total -= free;
  }
  std::ranges::shuffle(writers, std::mt19937_64(seed));

  std::vector<uint64_t> ends;
  std::set<uint64_t> cuts = {kOne};
  for (const auto& [share, node] : writers) {
    cuts.insert(ends.emplace_back((ends.empty() ? 0 : ends.back()) + share) % kOne);
  }
  std::vector<StripePlan> stripes;
  uint64_t from = 0;
  for (const uint64_t to : cuts) {
    const uint64_t at = std::exchange(from, to);
    if ((to - at) * 32 * writers.size() < kOne) continue;  // A sliver is not worth its files.
    StripePlan& stripe =
        stripes.emplace_back(StripePlan{.weight = static_cast<double>(to - at) / kOne});
    for (uint64_t point = at; point < ends.back(); point += kOne) {
      stripe.nodes.push_back(writers[std::ranges::upper_bound(ends, point) - ends.begin()].second);
    }
  }
  std::ranges::stable_sort(stripes, std::greater(), &StripePlan::weight);
  stripes.resize(std::min(stripes.size(), kMaxStripes));
  return stripes;
}

}  // namespace ckptd::server
