// Comparing a state with what a checkpoint holds, before any memory is written.
#ifndef CKPTD_CLIENT_PLAN_STATE_CHECK_H_
#define CKPTD_CLIENT_PLAN_STATE_CHECK_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "client/plan/manifest_index.h"
#include "client/plan/report.h"
#include "client/plan/view.h"

namespace ckptd::client {

// `entries` has at least one shard of each stored tensor and blob, by name and rank. Another dtype
// or shape is FailedPrecondition. So are missing and unread names if `strict`; else the report
// lists them. Other ranks' values never count as unread.
absl::Status CheckStateMatches(const State& state, const ManifestIndex& entries, int32_t rank,
                               bool strict, Report& report);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_STATE_CHECK_H_
