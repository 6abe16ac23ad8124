// The nodes' shares, each at most 1, are laid end to end from 0 to the number of copies. For any t
// below 1, the nodes at t, t + 1 and so on are then distinct. Each range of t that gives the same
// nodes is a stripe. A zone's nodes lie side by side, so the same holds for zones.
#include "server/cluster/save/striping.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <random>
#include <set>
#include <utility>

namespace ckptd::server {

namespace {

constexpr uint64_t kOne = 1 << 20;

struct Claim {
  std::string name;
  long double free_bytes;
  uint64_t most;
  uint64_t share = 0;
};

// In proportion to their free space, as far as each may take it. They end up in a random order.
void Divide(uint64_t amount, std::vector<Claim>& claims, std::mt19937_64& random) {
  std::ranges::stable_sort(claims, std::greater(),
                           [](const Claim& one) { return one.free_bytes / one.most; });
  long double total = 0;
  for (const Claim& one : claims) total += one.free_bytes;
  for (Claim& one : claims) {
    one.share = std::min(
        {one.most, amount, static_cast<uint64_t>(std::ceil(amount * (one.free_bytes / total)))});
    amount -= one.share;
    total -= one.free_bytes;
  }
  std::ranges::shuffle(claims, random);
}

// Each node's share, zone after zone.
std::vector<Claim> SharesOf(const std::map<std::string, NodeRoom>& nodes, uint32_t replicas,
                            uint64_t seed) {
  std::map<std::string, std::vector<Claim>> by_zone;
  for (const auto& [node, room] : nodes)
    by_zone[room.zone].push_back(
        {node, static_cast<long double>(std::max<uint64_t>(room.free_bytes, 1)), kOne});
  std::vector<Claim> zones;
  for (uint64_t each = 1, all = 0; all < replicas * kOne; ++each) {
    zones.clear();
    all = 0;
    for (const auto& [name, members] : by_zone) {
      Claim& zone = zones.emplace_back(Claim{name, 0, std::min(each, members.size()) * kOne});
      for (const Claim& node : members) zone.free_bytes += node.free_bytes;
      all += zone.most;
    }
  }
  std::mt19937_64 random(seed);
  Divide(replicas * kOne, zones, random);
  std::vector<Claim> shares;
  for (const Claim& zone : zones) {
    Divide(zone.share, by_zone[zone.name], random);
    std::ranges::move(by_zone[zone.name], std::back_inserter(shares));
  }
  return shares;
}

}  // namespace

std::vector<StripePlan> PlanStripes(const std::map<std::string, NodeRoom>& nodes, uint32_t replicas,
                                    uint64_t seed) {
  const std::vector<Claim> writers = SharesOf(nodes, replicas, seed);
  std::vector<uint64_t> ends;
  std::set<uint64_t> cuts = {kOne};
  for (const Claim& node : writers) {
    cuts.insert(ends.emplace_back((ends.empty() ? 0 : ends.back()) + node.share) % kOne);
  }
  std::vector<StripePlan> stripes;
  uint64_t from = 0;
  for (const uint64_t to : cuts) {
    const uint64_t at = std::exchange(from, to);
    if ((to - at) * 32 * writers.size() < kOne) continue;  // A sliver is not worth its files.
    StripePlan& stripe =
        stripes.emplace_back(StripePlan{.weight = static_cast<double>(to - at) / kOne});
    for (uint64_t point = at; point < ends.back(); point += kOne) {
      stripe.nodes.push_back(writers[std::ranges::upper_bound(ends, point) - ends.begin()].name);
    }
  }
  std::ranges::stable_sort(stripes, std::greater(), &StripePlan::weight);
  stripes.resize(std::min(stripes.size(), kMaxStripes));
  return stripes;
}

}  // namespace ckptd::server
