#include "server/catalog/steps.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/names.h"
#include "common/text.h"
#include "server/catalog/ranking.h"

namespace ckptd::server {
namespace {

constexpr size_t kListPage = 2000;

absl::Status Pinned(const std::string& run, int64_t step) {
  return Error(Code::kAlreadyExists, Label(run, step), " is pinned; unpin it first");
}

bool IsParent(const v1::Summary& summary, const v1::Parents& parents) {
  return std::ranges::count(parents.ids(), summary.id()) > 0 ||
         (!parents.job().empty() && parents.job() == summary.job());
}

std::optional<v1::Previous> PreviousTo(const Steps& steps, int64_t step) {
  const auto at = steps.lower_bound(step);
  if (at != steps.end() && at->first == step && at->second.summary.has_previous())
    return at->second.summary.previous();
  if (at == steps.begin()) return std::nullopt;
  v1::Previous previous;
  previous.set_step(std::prev(at)->first);
  previous.set_created_unix_ms(std::prev(at)->second.summary.created_unix_ms());
  return previous;
}

// Null if there is none.
const Record* BestOf(const Steps& steps) {
  const Record* latest = LatestUndamaged(steps);
  if (latest == nullptr) return nullptr;
  for (const Record* record : BestFirst(steps, latest->summary.keep())) {
    if (!record->damaged) return record;
  }
  return nullptr;
}

}  // namespace

bool IsSuspect(const Record& record) {
  const auto failed = [](const PackHold& pack) { return pack->suspect || !pack->present; };
  return record.damaged || record.suspect ||
         (record.packs != nullptr && !record.only_archived &&
          std::ranges::any_of(*record.packs, failed));
}

bool HasOnlyArchived(const Runs& runs) {
  return std::ranges::any_of(runs, [](const auto& run) {
    return std::ranges::any_of(run.second, [](const auto& at) { return at.second.only_archived; });
  });
}

const Record* LatestUndamaged(const Steps& steps) {
  for (const auto& [step, record] : std::views::reverse(steps)) {
    if (!record.damaged) return &record;
  }
  return nullptr;
}

v1::Summary WithRun(v1::Summary summary, const std::string& run) {
  if (summary.run().empty()) summary.set_run(run);
  return summary;
}

std::string Label(const std::string& run, int64_t step) {
  return absl::StrCat("step ", step, " of the run ", Quote(run));
}

std::string RunName(const Steps& steps) {
  for (const auto& [step, record] : steps) {
    if (record.damage.empty()) return record.summary.run();
  }
  return "";
}

v1::Checkpoint Describe(const Record& record, const std::string& run) {
  v1::Checkpoint checkpoint;
  *checkpoint.mutable_summary() = record.summary;
  checkpoint.mutable_summary()->set_run(run);
  checkpoint.set_pinned(record.pinned);
  checkpoint.set_damage(record.damage);
  checkpoint.set_damaged(record.damaged);
  checkpoint.set_suspect(IsSuspect(record));
  checkpoint.set_archived(record.archived);
  checkpoint.set_only_archived(record.only_archived);
  return checkpoint;
}

absl::StatusOr<SaveTarget> TargetIn(const Steps& steps, const v1::BeginSaveRequest& request) {
  SaveTarget target{.step = request.step(),
                    .history = CheckHistory(steps, request.run(), ParentsIn(request))};
  if (!request.has_step() && !steps.empty()) {
    const int64_t latest = steps.rbegin()->first;
    target.step = latest + (latest < INT64_MAX ? 1 : 0);
  } else if (request.overwrite() && steps.contains(target.step)) {
    target.replaces = steps.at(target.step).summary.id();
  }
  target.previous = PreviousTo(steps, target.step);
  absl::Status status = CheckTarget(steps, request.run(), target);
  if (status.ok()) return target;
  // That another job has the step says more than that it is taken, on every rank.
  if (request.has_parents()) RETURN_IF_ERROR(CheckHistory(steps, request.run(), request.parents()));
  return status;
}

absl::Status CheckTarget(const Steps& steps, const std::string& run, const SaveTarget& target) {
  const Record* latest = LatestUndamaged(steps);
  if (latest != nullptr && target.step < latest->summary.step()) {
    return Error(Code::kAlreadyExists, Label(run, target.step), " is below its latest, ",
                 latest->summary.step(),
                 "; save under another run name to fork it, or remove the later steps with "
                 "\"ckpt rewind\"");
  }
  const auto taken = steps.find(target.step);
  if (taken == steps.end()) return absl::OkStatus();
  const Record& record = taken->second;
  if (!record.damaged && target.replaces != record.summary.id()) {
    return Error(Code::kAlreadyExists, Label(run, target.step),
                 target.replaces.empty() ? " exists; save a later step, or ask to overwrite it"
                                         : " was overwritten by another save meanwhile");
  }
  return record.pinned ? Pinned(run, target.step) : absl::OkStatus();
}

absl::Status CheckHistory(const Steps& steps, const std::string& run,
                          const std::optional<v1::Parents>& parents) {
  if (!parents) return absl::OkStatus();
  // A job may outlive a store, whose archive then lacks the job's last checkpoints.
  const auto tells_nothing = [&](const auto& at) {
    return at.second.adopted && !IsParent(at.second.summary, *parents);
  };
  if (!parents->ids().empty() && std::ranges::all_of(steps, tells_nothing)) return absl::OkStatus();
  for (const auto& [step, record] : std::views::reverse(steps)) {
    if (IsParent(record.summary, *parents)) break;
    if (record.damaged) continue;
    return Error(
        Code::kAlreadyExists, "the latest checkpoint of the run ", Quote(run), " is step ", step,
        ", saved by ", WriterOf(record.summary),
        parents->ids().empty() ? ", and this job has not resumed from it"
                               : ", and is not the one that this job last resumed or saved",
        "; resume from it, or give this job a run name of its own",
        parents->ids().empty() ? "" : ". To go back to an older step, first rewind the run to it");
  }
  return absl::OkStatus();
}

std::optional<v1::Parents> ParentsIn(const v1::BeginSaveRequest& request) {
  return request.rank() == 0 && request.has_parents() ? std::optional(request.parents())
                                                      : std::nullopt;
}

std::string SoundStepAdvice(const Steps& steps, int64_t damaged) {
  if (steps.contains(damaged) && steps.at(damaged).archived && !steps.at(damaged).only_archived)
    return "the archive has a copy, which is about to take its place; try again";
  std::string doubtful;
  for (const auto& [step, record] : std::views::reverse(steps)) {
    if (step == damaged || record.damaged) continue;
    if (!IsSuspect(record)) return absl::StrCat("the newest sound step is ", step, doubtful);
    if (!doubtful.empty()) continue;
    doubtful = absl::StrCat("; step ", step, " uses a file that has failed a check, and \"ckpt ",
                            "verify\" tells whether it is whole");
  }
  return "no other step of the run is known to be sound" + doubtful;
}

v1::FindRequest RequestFor(const std::string& run, std::optional<int64_t> step) {
  v1::FindRequest request;
  request.set_run(run);
  if (step) request.set_step(*step);
  return request;
}

absl::Status NoCheckpoint(const std::string& id) {
  return Error(Code::kNotFound, "the store has no checkpoint ", absl::BytesToHexString(id));
}

const Record* NextIn(const Steps& steps, const v1::Cursor& cursor) {
  for (const auto& [step, record] : steps) {
    const bool later =
        cursor.has_created_unix_ms() && record.summary.created_unix_ms() > cursor.created_unix_ms();
    if (!record.damaged && (step > cursor.step() || later)) return &record;
  }
  return nullptr;
}

absl::StatusOr<int64_t> FindIn(const Steps& steps, const v1::FindRequest& request) {
  const std::string run = absl::StrCat("the run ", Quote(request.run()));
  if (steps.empty()) return Error(Code::kNotFound, run, " has no checkpoints");
  if (request.has_after()) {
    if (const Record* next = NextIn(steps, request.after())) return next->summary.step();
    return Error(Code::kNotFound, run, " has no new step");
  }
  const auto has_id = [&](const auto& at) { return at.second.summary.id() == request.id(); };
  auto found = std::prev(steps.end());
  if (request.has_step()) found = steps.find(request.step());
  if (request.has_id()) found = std::ranges::find_if(steps, has_id);
  if (found != steps.end()) return found->first;
  return Error(Code::kNotFound, run, " has no ",
               request.has_id() ? "checkpoint " + absl::BytesToHexString(request.id())
                                : absl::StrCat("step ", request.step()),
               "; its latest step is ", steps.rbegin()->first);
}

void ListPage(const Runs& runs, const v1::ListRequest& request, const Visible& visible,
              v1::ListReply& reply) {
  const std::string own_key = RunKey(request.run());
  std::multimap<std::string, const Steps*> listed;
  for (const auto& [key, steps] : runs) {
    std::string name = key == own_key ? request.run() : RunName(steps);
    if ((key == own_key || (request.under() && Covers(request.run(), name))) && visible(name)) {
      listed.emplace(std::move(name), &steps);
    }
  }
  const v1::Summary& after = request.after();
  for (auto run = listed.lower_bound(after.run()); run != listed.end(); ++run) {
    const auto& [name, steps] = *run;
    const Record* best = BestOf(*steps);
    const bool resumed = request.has_after() && name == after.run();
    for (auto at = resumed ? steps->upper_bound(after.step()) : steps->begin(); at != steps->end();
         ++at) {
      reply.set_more(reply.checkpoints_size() == kListPage);
      if (reply.more()) return;
      *reply.add_checkpoints() = Describe(at->second, name);
      reply.mutable_checkpoints()->rbegin()->set_best(&at->second == best);
    }
  }
}

void Tally(const v1::Summary& summary, uint32_t copies, v1::SurveyReply& reply) {
  constexpr int kNamed = 100;
  reply.set_checkpoints(reply.checkpoints() + 1);
  if (copies >= reply.replicas()) return;
  reply.set_short_checkpoints(reply.short_checkpoints() + 1);
  auto& worst = *reply.mutable_worst();
  *worst.Add()->mutable_summary() = summary;
  worst.rbegin()->set_copies(copies);
  for (int at = worst.size() - 1; at > 0 && worst[at - 1].copies() > copies; --at) {
    worst.SwapElements(at - 1, at);
  }
  if (worst.size() > kNamed) worst.RemoveLast();
}

absl::StatusOr<std::vector<Removal>> Requested(const Steps& steps, const v1::RemoveRequest& request,
                                               const std::string& who) {
  v1::FindRequest find = RequestFor(request.run(), std::nullopt);
  if (request.has_step()) find.set_step(request.step());
  if (request.has_after()) find.set_step(request.after());
  if (request.has_id()) find.set_id(request.id());
  ASSIGN_OR_RETURN(const int64_t named, FindIn(steps, find));
  std::string why = request.all() ? "on request, with its whole run" : "on request";
  if (request.has_after()) absl::StrAppend(&why, ", by a rewind to step ", named);
  std::vector<Removal> chosen;
  for (const auto& [step, record] : steps) {
    if (request.has_after() ? step <= named : !request.all() && step != named) continue;
    const v1::Summary summary = WithRun(record.summary, request.run());
    if (record.pinned && summary.run().empty()) {
      return Error(Code::kAlreadyExists, "the checkpoint is pinned; unpin step ", step,
                   " of its run, or stop ckptd and delete each copy of ", PinName(summary));
    }
    if (record.pinned) return Pinned(summary.run(), step);
    chosen.push_back({summary, who, why});
  }
  return chosen;
}

std::vector<Removal> Superseded(const Steps& steps, const v1::Summary& summary,
                                const std::string& replaces,
                                const std::optional<v1::Parents>& parents) {
  const bool resumed = parents && std::ranges::any_of(steps, [&](const auto& at) {
                         return IsParent(at.second.summary, *parents);
                       });
  std::vector<Removal> superseded;
  for (auto at = steps.lower_bound(summary.step()); at != steps.end(); ++at) {
    const Record& record = at->second;
    if (record.pinned) continue;
    superseded.push_back(
        {WithRun(record.summary, summary.run()), WriterOf(summary),
         record.damaged
             ? absl::StrCat("it was damaged, and the run went on with a new step ", summary.step())
             : "it was overwritten",
         !resumed && record.summary.id() != replaces});
  }
  return superseded;
}

}  // namespace ckptd::server
