// The rules for a run's steps, wherever they are recorded: which may be saved, found and removed.
#ifndef CKPTD_SERVER_CATALOG_STEPS_H_
#define CKPTD_SERVER_CATALOG_STEPS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/control.pb.h"
#include "common/status.h"
#include "server/catalog/audit_log.h"
#include "server/catalog/records.h"

namespace ckptd::server {

// Where a save will go.
struct SaveTarget {
  int64_t step = 0;
  std::string replaces;  // The id of the checkpoint to overwrite, or empty.
  // The address of the node that coordinates the save. With it, the other fields are unset.
  std::string elsewhere;
  // A failure if the rank that asked may not add to the run, so that the save fails on every rank.
  absl::Status history;
  std::optional<v1::Previous> previous;
};

using Visible = std::function<bool(const std::string& run)>;

// It is damaged, or uses a pack that is missing or has failed a check.
bool IsSuspect(const Record& record);
bool HasOnlyArchived(const Runs& runs);
// Null if there is none.
const Record* LatestUndamaged(const Steps& steps);
// An unreadable manifest does not tell its run.
v1::Summary WithRun(v1::Summary summary, const std::string& run);

// Such as: step 3 of the run "llama".
std::string Label(const std::string& run, int64_t step);
// Empty if all of its manifests are unreadable.
std::string RunName(const Steps& steps);
v1::Checkpoint Describe(const Record& record, const std::string& run);

// A checkpoint that is known to be damaged is passed over by these three, and so blocks no save.
absl::StatusOr<SaveTarget> TargetIn(const Steps& steps, const v1::BeginSaveRequest& request);
absl::Status CheckTarget(const Steps& steps, const std::string& run, const SaveTarget& target);
// With no parents, a save may follow any checkpoint.
absl::Status CheckHistory(const Steps& steps, const std::string& run,
                          const std::optional<v1::Parents>& parents);
std::optional<v1::Parents> ParentsIn(const v1::BeginSaveRequest& request);
// For the error of a damaged step: which one to use instead.
std::string SoundStepAdvice(const Steps& steps, int64_t damaged);

// With no step, for the latest.
v1::FindRequest RequestFor(const std::string& run, std::optional<int64_t> step);
absl::Status NoCheckpoint(const std::string& id);
// Null if the follower has seen all.
const Record* NextIn(const Steps& steps, const v1::Cursor& cursor);
// Returns the step.
absl::StatusOr<int64_t> FindIn(const Steps& steps, const v1::FindRequest& request);
// A run whose manifests are all damaged has the empty name.
void ListPage(const Runs& runs, const v1::ListRequest& request, const Visible& visible,
              v1::ListReply& reply);

// Counts a checkpoint whose worst part has this many copies. The reply must have its `replicas`.
void Tally(const v1::Summary& summary, uint32_t copies, v1::SurveyReply& reply);

// Fails if one is pinned.
absl::StatusOr<std::vector<Removal>> Requested(const Steps& steps, const v1::RemoveRequest& request,
                                               const std::string& who);
// Those that a new checkpoint takes the place of: that of its step, and damaged ones above it.
// Most of a damaged one may be sound, so its files stay unless the job went on from an older step.
std::vector<Removal> Superseded(const Steps& steps, const v1::Summary& summary,
                                const std::string& replaces,
                                const std::optional<v1::Parents>& parents);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_STEPS_H_
