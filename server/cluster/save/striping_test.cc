#include "server/cluster/save/striping.h"

#include <cstdint>
#include <map>
#include <random>
#include <set>
#include <string>

#include "common/limits.h"
#include "tests/support/checks.h"

namespace ckptd::server {
namespace {

TEST(PlanStripes, GivesDistinctNodesSharesThatFollowTheirFreeSpace) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 500; ++round) {
    const uint32_t replicas = 1 + random() % 3;
    std::map<std::string, uint64_t> free;
    for (uint64_t left = replicas + random() % 12; left > 0; --left) {
      free[std::to_string(left)] =
          round % 5 == 0 ? random() >> (14 + random() % 50) : random() % kGiB;
    }
    std::map<std::string, NodeRoom> nodes;
    for (const auto& [node, bytes] : free) nodes[node] = {bytes, node};
    std::map<std::string, double> writers;
    double total = 0;
    for (const StripePlan& stripe : PlanStripes(nodes, replicas, round)) {
      ASSERT_EQ(std::set(stripe.nodes.begin(), stripe.nodes.end()).size(), replicas);
      for (const std::string& node : stripe.nodes) writers[node] += stripe.weight;
      total += stripe.weight;
    }
    ASSERT_NEAR(total, 1, 0.04);
    for (const auto& [a, free_a] : free) {
      for (const auto& [b, free_b] : free) {
        if (free_a < free_b || free_b == 0 || writers[a] > 0.95) continue;
        ASSERT_NEAR(writers[b], writers[a] * free_b / free_a, 0.04) << round;
      }
    }
  }
}

TEST(PlanStripes, GivesNoZoneMoreCopiesThanItMust) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 500; ++round) {
    const uint32_t replicas = 2 + random() % 2;
    const uint64_t zone_count = 1 + random() % 4;
    std::map<std::string, NodeRoom> nodes;
    std::set<std::string> zones;
    for (uint64_t left = replicas + random() % 12; left > 0; --left) {
      const std::string& zone = *zones.insert(std::to_string(random() % zone_count)).first;
      nodes[std::to_string(left)] = {random() >> (14 + random() % 50), zone};
    }
    double total = 0;
    for (const StripePlan& stripe : PlanStripes(nodes, replicas, round)) {
      std::set<std::string> used;
      for (const std::string& node : stripe.nodes) used.insert(nodes[node].zone);
      ASSERT_EQ(std::set(stripe.nodes.begin(), stripe.nodes.end()).size(), replicas) << round;
      ASSERT_EQ(used.size(), std::min<size_t>(replicas, zones.size())) << round;
      total += stripe.weight;
    }
    ASSERT_NEAR(total, 1, 0.04);
  }
}

}  // namespace

}  // namespace ckptd::server
