#include "client/plan/state_check.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_join.h"
#include "common/layout/shard.h"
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
  std::vector<bool> wanted(entries.all().size());  // Set for the first of a name.
  std::set<std::string> missing;
  for (const View& view : state) {
    const v1::Shard& shard = *view.shard;
    const std::span<const ManifestIndex::Stored> named = entries.Named(shard.name());
    if (!named.empty()) wanted[named.data() - entries.all().data()] = true;
    if (!named.empty() && named[0].shard.has_rank() != shard.has_rank()) {
      return Error(Code::kFailedPrecondition, Quote(shard.name()), " is ",
                   shard.has_rank() ? "shared" : "per-rank", " in the checkpoint and ",
                   shard.has_rank() ? "per-rank" : "shared", " in the state");
    }
    const std::span<const ManifestIndex::Stored> stored = OfRank(named, RankOf(shard));
    if (stored.empty()) {
      missing.insert(shard.name());
    } else if (!SameType(stored[0].shard, shard)) {
      return Error(Code::kFailedPrecondition, NameOf(shard), " is ", TypeOf(stored[0].shard),
                   " in the checkpoint and ", TypeOf(shard), " in the state");
    }
  }
  report.missing.assign(missing.begin(), missing.end());
  for (size_t at = 0; at < wanted.size();) {
    const std::string& name = entries.all()[at].shard.name();
    const std::span<const ManifestIndex::Stored> named = entries.Named(name);
    if (!wanted[at] && (!named[0].shard.has_rank() || !OfRank(named, rank).empty())) {
      report.unread.push_back(name);
    }
    at += named.size();
  }

  std::vector<std::string> faults;
  if (!report.missing.empty()) faults.push_back("the checkpoint lacks " + Some(report.missing));
  if (!report.unread.empty()) faults.push_back("the state lacks " + Some(report.unread));
  if (!strict || faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(faults, "; "));
}

}  // namespace ckptd::client
