#include "server/catalog/steps.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr size_t kListPage = 2000;

absl::Status Pinned(const std::string& run, int64_t step) {
  return Error(Code::kAlreadyExists, Label(run, step), " is pinned; unpin it first");
}

std::string RunName(const Steps& steps) {
  for (const auto& [step, record] : steps) {
    if (record.damage.empty()) return record.summary.run();
  }
  return "";
}

}  // namespace

std::string Label(const std::string& run, int64_t step) {
  return absl::StrCat("step ", step, " of the run ", Quote(run));
}

v1::Checkpoint Describe(const Record& record, const std::string& run) {
  v1::Checkpoint checkpoint;
  *checkpoint.mutable_summary() = record.summary;
  checkpoint.mutable_summary()->set_run(run);
  checkpoint.set_pinned(record.pinned);
  checkpoint.set_damage(record.damage);
  const auto failed = [](const PackHold& pack) { return pack->suspect || pack->path.empty(); };
  checkpoint.set_suspect(!record.damage.empty() || record.suspect ||
                         (record.packs != nullptr && std::ranges::any_of(*record.packs, failed)));
  return checkpoint;
}

absl::StatusOr<Target> TargetIn(const Steps& steps, const v1::BeginSaveRequest& request) {
  Target target{.step = request.step()};
  if (!steps.empty()) {
    const auto& [latest, record] = *steps.rbegin();
    if (!request.has_step()) {
      target.step = latest + (latest < INT64_MAX ? 1 : 0);
    } else if (request.overwrite() && request.step() == latest) {
      target.replaces = record.summary.id();
    }
  }
  RETURN_IF_ERROR(CheckTarget(steps, request.run(), target));
  return target;
}

absl::Status CheckTarget(const Steps& steps, const std::string& run, const Target& target) {
  if (steps.empty()) return absl::OkStatus();
  const auto& [latest, record] = *steps.rbegin();
  if (target.step > latest) return absl::OkStatus();
  if (target.step < latest) {
    return Error(Code::kAlreadyExists, Label(run, target.step), " is below its latest, ", latest,
                 "; save under another run name to fork it, or remove the later steps with "
                 "\"ckpt rm\"");
  }
  if (target.replaces != record.summary.id()) {
    return Error(Code::kAlreadyExists, Label(run, latest),
                 target.replaces.empty() ? " exists; save a later step, or ask to overwrite it"
                                         : " was overwritten by another save meanwhile");
  }
  return record.pinned ? Pinned(run, latest) : absl::OkStatus();
}

v1::FindRequest RequestFor(const std::string& run, std::optional<int64_t> step) {
  v1::FindRequest request;
  request.set_run(run);
  if (step) request.set_step(*step);
  return request;
}

absl::StatusOr<int64_t> FindIn(const Steps& steps, const v1::FindRequest& request) {
  const std::string run = absl::StrCat("the run ", Quote(request.run()));
  if (steps.empty()) return Error(Code::kNotFound, run, " has no checkpoints");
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
    const bool resumed = request.has_after() && name == after.run();
    for (auto at = resumed ? steps->upper_bound(after.step()) : steps->begin(); at != steps->end();
         ++at) {
      reply.set_more(reply.checkpoints_size() == kListPage);
      if (reply.more()) return;
      *reply.add_checkpoints() = Describe(at->second, name);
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

absl::StatusOr<std::vector<int64_t>> StepsToRemove(const Steps& steps, const std::string& run,
                                                   std::optional<int64_t> step) {
  RETURN_IF_ERROR(FindIn(steps, RequestFor(run, step)).status());
  std::vector<int64_t> chosen;
  for (const auto& [other, record] : steps) {
    if (step.value_or(other) != other) continue;
    if (record.pinned) return Pinned(run, other);
    chosen.push_back(other);
  }
  return chosen;
}

std::vector<int64_t> Expired(const Steps& steps) {
  const int64_t keep = steps.empty() ? 0 : steps.rbegin()->second.keep_last;
  std::vector<int64_t> expired;
  if (keep == 0 || std::cmp_less_equal(steps.size(), keep)) return expired;
  for (auto at = steps.begin(), kept = std::prev(steps.end(), keep); at != kept; ++at) {
    if (!at->second.pinned) expired.push_back(at->first);
  }
  return expired;
}

}  // namespace ckptd::server
