#include "client/plan/state_check.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "common/layout/shard.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

std::string Some(const std::vector<std::string>& names) {
  std::vector<std::string> quoted;
  for (size_t i = 0; i < std::min(names.size(), kListed); ++i) quoted.push_back(Quote(names[i]));
  return ListSome(quoted, names.size());
}

}  // namespace

absl::Status CheckStateMatches(const State& state, const ManifestIndex& entries, int32_t rank,
                               bool strict, Report& report) {
  std::vector<std::atomic<bool>> wanted(entries.all().size());  // Set for all of a name.
  absl::Mutex mutex;
  std::set<std::string> missing;
  const auto check = [&](const v1::Shard& shard) {
    const std::span<const ManifestIndex::Stored> named = entries.Named(shard.name());
    for (const ManifestIndex::Stored& one : named) {
      if (wanted[&one - entries.all().data()].exchange(true)) break;
    }
    if (!named.empty() && named[0].shard.has_rank() != shard.has_rank()) {
      return Error(Code::kFailedPrecondition, Quote(shard.name()), " is ",
                   shard.has_rank() ? "shared" : "per-rank", " in the checkpoint and ",
                   shard.has_rank() ? "per-rank" : "shared", " in the state");
    }
    const std::span<const ManifestIndex::Stored> stored = OfRank(named, RankOf(shard));
    if (stored.empty()) {
      const absl::MutexLock lock(&mutex);
      missing.insert(shard.name());
    } else if (!SameType(stored[0].shard, shard)) {
      return Error(Code::kFailedPrecondition, NameOf(shard), " is ", TypeOf(stored[0].shard),
                   " in the checkpoint and ", TypeOf(shard), " in the state");
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(InParallel(state.size(), kTensorsAtOnce, [&](size_t at, size_t end) {
    for (; at < end; ++at) RETURN_IF_ERROR(check(*state[at].shard));
    return absl::OkStatus();
  }));
  report.missing.assign(missing.begin(), missing.end());
  for (size_t at = 0; at < wanted.size(); ++at) {
    if (wanted[at]) continue;
    const std::string& name = entries.all()[at].shard.name();
    const std::span<const ManifestIndex::Stored> named = entries.Named(name);
    if (!named[0].shard.has_rank() || !OfRank(named, rank).empty()) report.unread.push_back(name);
    at += named.size() - 1;
  }
  std::vector<std::string> faults;
  if (!report.missing.empty()) faults.push_back("the checkpoint lacks " + Some(report.missing));
  if (!report.unread.empty()) faults.push_back("the state lacks " + Some(report.unread));
  if (!strict || faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(faults, "; "));
}

}  // namespace ckptd::client
