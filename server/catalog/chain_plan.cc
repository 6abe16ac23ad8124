#include "server/catalog/chain_plan.h"

#include <optional>
#include <utility>

#include "common/layout/chains.h"
#include "common/layout/shard.h"

namespace ckptd::server {
namespace {

using Packs = PreviousCheckpoint::Packs;

// A chain that begins anew keeps so many, for the followers that are a few steps behind.
constexpr size_t kDifferencesForFollowers = 4;

class ChainPlanner {
 public:
  // From what the previous checkpoint has of this version of the shard.
  ChainPlanner(const PreviousCheckpoint& previous, const std::string& version, uint64_t bytes)
      : previous_(previous), bytes_(bytes), plan_{version} {
    const v1::Shard* old = previous.ChainOf(version);
    if (old == nullptr || ShardBytes(*old) != bytes) return;
    plan_.base = old->digest();
    for (const v1::Difference& one : old->differences()) plan_.differences.push_back(&one);
    first_needed_ = FirstDifferenceAfter(*old, old->digest());
  }

  std::optional<ChainPlan> Unchanged() && {
    if (!HasRoomFrom(first_needed_, Packs::kHalfInUse)) return std::nullopt;
    return From(first_needed_);
  }

  ChainPlan With(const v1::Difference& next) && {
    plan_.differences.push_back(declared_ = &next);
    if (HasRoomFrom(first_needed_, Packs::kAny)) return From(first_needed_);
    plan_.base = next.to();
    return From(plan_.differences.size() - 1);
  }

 private:
  bool IsFit(const v1::Difference* one) const {
    return one == declared_ || previous_.Find(DigestFrom(one->stored().digest()),
                                              ShardBytes(one->stored()), Packs::kAny);
  }

  uint64_t BytesFrom(size_t first) const {
    uint64_t bytes = 0;
    for (; first < plan_.differences.size(); ++first)
      bytes += ShardBytes(plan_.differences[first]->stored());
    return bytes;
  }

  // Whether the base and these differences can be referred to, and are quick enough to load.
  bool HasRoomFrom(size_t first, Packs base_packs) const {
    const auto base = previous_.Find(DigestFrom(plan_.base), bytes_, base_packs);
    if (!base || plan_.differences.size() - first > kMaxDifferences) return false;
    uint64_t stored = 0;
    for (const PackRead& read : base->reads) stored += read.stored.length();
    if (BytesFrom(first) > stored / kShardToDifferences) return false;
    for (; first < plan_.differences.size(); ++first) {
      if (!IsFit(plan_.differences[first])) return false;
    }
    return true;
  }

  ChainPlan From(size_t first) {
    std::vector<const v1::Difference*>& all = plan_.differences;
    while (first > 0 && all.size() - first < kDifferencesForFollowers &&
           BytesFrom(first - 1) <= bytes_ / kShardToDifferences && IsFit(all[first - 1])) {
      --first;
    }
    all.erase(all.begin(), all.begin() + static_cast<ptrdiff_t>(first));
    return std::move(plan_);
  }

  const PreviousCheckpoint& previous_;
  const uint64_t bytes_;
  ChainPlan plan_;
  size_t first_needed_ = 0;  // By a load.
  const v1::Difference* declared_ = nullptr;
};

}  // namespace

ChainPlan PlanChain(const v1::Shard& declared, const PreviousCheckpoint* previous) {
  const std::string& content = ContentDigest(declared);
  if (previous != nullptr && previous->ChainOf(content) != nullptr) {
    if (auto same = ChainPlanner(*previous, content, ShardBytes(declared)).Unchanged())
      return *std::move(same);
  }
  // That is how a save offers a difference. A copy declares the chain that its source has.
  if (previous != nullptr && declared.differences_size() == 1 && IsItsBase(declared)) {
    const v1::Difference& next = declared.differences(0);
    return ChainPlanner(*previous, next.from(), ShardBytes(declared)).With(next);
  }
  ChainPlan plan{declared.digest()};
  for (const v1::Difference& one : declared.differences()) plan.differences.push_back(&one);
  return plan;
}

}  // namespace ckptd::server
