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
    std::map<std::string, double> writers;
    double total = 0;
    for (const StripePlan& stripe : PlanStripes(free, replicas, round)) {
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

// Nodes a to d, two copies, and a checkpoint of one stripe.
}  // namespace

}  // namespace ckptd::server
