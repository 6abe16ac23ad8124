#include "client/core/match.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_join.h"
#include "common/shard.h"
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

absl::Status Match(const State& state, const std::vector<v1::Shard>& entries, int32_t rank,
                   bool strict, Report& report) {
  std::set<std::string> wanted;
  std::set<std::string> missing;
  for (const View& view : state) {
    const v1::Shard& shard = *view.shard;
    wanted.insert(shard.name());
    const auto named = std::ranges::equal_range(entries, shard.name(), {}, &v1::Shard::name);
    if (!named.empty() && named.front().has_rank() != shard.has_rank()) {
      return Error(Code::kFailedPrecondition, Quote(shard.name()), " is ",
                   shard.has_rank() ? "shared" : "per-rank", " in the checkpoint and ",
                   shard.has_rank() ? "per-rank" : "shared", " in the state");
    }
    const auto stored = std::ranges::lower_bound(named, RankOf(shard), {}, RankOf);
    if (stored == named.end() || RankOf(*stored) != RankOf(shard)) {
      missing.insert(shard.name());
    } else if (!SameType(*stored, shard)) {
      return Error(Code::kFailedPrecondition, NameOf(shard), " is ", TypeOf(*stored),
                   " in the checkpoint and ", TypeOf(shard), " in the state");
    }
  }
  report.missing.assign(missing.begin(), missing.end());
  for (const v1::Shard& entry : entries) {
    if (!wanted.contains(entry.name()) && (!entry.has_rank() || entry.rank() == rank)) {
      report.unread.push_back(entry.name());
    }
  }

  std::vector<std::string> faults;
  if (!report.missing.empty()) faults.push_back("the checkpoint lacks " + Some(report.missing));
  if (!report.unread.empty()) faults.push_back("the state lacks " + Some(report.unread));
  if (!strict || faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(faults, "; "));
}

}  // namespace ckptd::client
