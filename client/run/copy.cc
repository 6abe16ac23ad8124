#include "client/run/copy.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/run/checkpoint.h"
#include "client/run/relay.h"
#include "client/run/save.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

using Listing = std::map<int64_t, v1::Checkpoint>;  // By step.

absl::StatusOr<Listing> ListSteps(Run& run) {
  Listing listing;
  RETURN_IF_ERROR(List(*run.context(), /*under=*/false,
                       [&](const v1::Checkpoint& one) { listing[one.summary().step()] = one; }));
  return listing;
}

// A checkpoint that is held, with its whole manifest.
struct Opened {
  std::shared_ptr<Checkpoint> checkpoint;
  std::unique_ptr<ManifestIndex> shards = std::make_unique<ManifestIndex>();

  const v1::Summary& summary() const { return checkpoint->info().summary(); }
};

absl::StatusOr<Opened> WithManifest(std::shared_ptr<Checkpoint> checkpoint,
                                    const Progress& progress) {
  Opened opened{std::move(checkpoint)};
  RETURN_IF_ERROR(opened.checkpoint->ReadManifest({}, progress, *opened.shards));
  return opened;
}

absl::StatusOr<Opened> OpenById(Run& run, const std::string& id, const Progress& progress) {
  v1::FindRequest request;
  request.set_id(id);
  ASSIGN_OR_RETURN(std::shared_ptr<Checkpoint> found, Checkpoint::Find(run.context(), request));
  return WithManifest(std::move(found), progress);
}

bool SameContent(const Opened& a, const Opened& b) {
  const auto same_shard = [](const ManifestIndex::Stored& x, const ManifestIndex::Stored& y) {
    return SameEntry(x.shard, y.shard) && SameType(x.shard, y.shard) &&
           BoxOf(x.shard) == BoxOf(y.shard) && ContentDigest(x.shard) == ContentDigest(y.shard);
  };
  const auto same_metric = [](const v1::Metric& x, const v1::Metric& y) {
    return x.name() == y.name() &&
           (x.value() == y.value() || (std::isnan(x.value()) && std::isnan(y.value())));
  };
  return a.summary().world_size() == b.summary().world_size() &&
         std::ranges::is_permutation(a.summary().metrics(), b.summary().metrics(), same_metric) &&
         std::ranges::equal(a.shards->all(), b.shards->all(), same_shard);
}

std::string StepList(const std::vector<int64_t>& steps) {
  std::vector<std::string> texts;
  texts.reserve(steps.size());
  for (const int64_t step : steps) texts.push_back(absl::StrCat(step));
  return (steps.size() == 1 ? "step " : "steps ") + ListSome(texts, texts.size());
}

class Copier {
 public:
  Copier(Run& from, Run& to, const CopyOptions& options)
      : from_(from), to_(to), options_(options) {}

  absl::StatusOr<Copied> Copy() {
    ASSIGN_OR_RETURN(const Listing wanted, Wanted());
    ASSIGN_OR_RETURN(there_, ListSteps(to_));
    for (const auto& [step, source] : wanted) RETURN_IF_ERROR(Consider(source, step));
    ASSIGN_OR_RETURN(const std::vector<int64_t> gaps, DropWhatHasNoPlace());
    for (const int64_t step : copied_.present) {
      if (wanted.at(step).pinned() && !there_.at(step).pinned())
        RETURN_IF_ERROR(to_.Pin(step, true));
    }
    for (const auto& [step, source] : lacking_) total_ += source.summary().bytes();
    for (const auto& [step, source] : lacking_) {
      RETURN_IF_ERROR(CopyOne(source, step));
      done_ += source.summary().bytes();
    }
    const absl::Status left_out = NoPlaceFor(gaps);
    if (damaged_.empty() && left_out.ok()) return std::move(copied_);
    if (damaged_.empty())
      return Error(left_out.code(), left_out.message(), ". The other steps are there");
    return Error(Code::kDataLoss, "all was copied but ", StepList(damaged_), ": ",
                 damage_.message(), left_out.ok() ? "" : "; also, ", left_out.message());
  }

 private:
  // By their step in the destination.
  absl::StatusOr<Listing> Wanted() {
    v1::FindRequest request;
    if (options_.step) request.set_step(*options_.step);
    if (options_.all) {
      ASSIGN_OR_RETURN(Listing all, ListSteps(from_));
      if (!all.empty()) return all;
    }
    ASSIGN_OR_RETURN(held_, Checkpoint::Find(from_.context(), request));
    return Listing{{options_.as.value_or(held_->info().summary().step()), held_->info()}};
  }

  absl::StatusOr<Opened> OpenSource(const v1::Checkpoint& listed) {
    return held_ != nullptr ? WithManifest(held_, quiet_)
                            : OpenById(from_, listed.summary().id(), quiet_);
  }

  // Lets a copy of a whole run go on without a checkpoint that the source cannot give.
  absl::Status PassOver(const v1::Checkpoint& source, const absl::Status& status) {
    const int64_t step = source.summary().step();
    if (!options_.all) return status;
    if (absl::IsNotFound(status)) {
      copied_.notes.push_back(absl::StrCat("step ", step, " was removed before its turn"));
    } else if (absl::IsDataLoss(status)) {
      damaged_.push_back(step);
      damage_.Update(status);
    } else {
      return status;
    }
    return absl::OkStatus();
  }

  // Counts it as present or as lacking, unless it is passed over.
  absl::Status Consider(const v1::Checkpoint& source, int64_t step) {
    if (const auto taken = there_.find(step); taken != there_.end() && !taken->second.damaged()) {
      const absl::StatusOr<Opened> ours = OpenSource(source);
      if (!ours.ok()) return PassOver(source, ours.status());
      const absl::StatusOr<bool> same = IsSoundCopy(*ours, taken->second);
      if (absl::IsDataLoss(same.status())) {
        taken->second.set_damaged(true);
      } else if (absl::IsNotFound(same.status())) {
        there_.erase(taken);
      } else if (!same.ok()) {
        return Annotate(same.status(), "the destination");
      } else if (*same) {
        copied_.present.push_back(copied_.report.step = step);
        copied_.report.id = taken->second.summary().id();
        return absl::OkStatus();
      }
    }
    if (options_.all && source.damaged()) {
      return PassOver(source, Error(Code::kDataLoss, "step ", step, " is damaged in the source"));
    }
    lacking_[step] = source;
    return absl::OkStatus();
  }

  absl::StatusOr<bool> IsSoundCopy(const Opened& ours, const v1::Checkpoint& there) {
    ASSIGN_OR_RETURN(const Opened theirs, OpenById(to_, there.summary().id(), quiet_));
    if (!SameContent(ours, theirs)) return false;
    if (there.suspect()) RETURN_IF_ERROR(theirs.checkpoint->Verify(quiet_).status());
    return true;
  }

  // A run grows only at its end. A gap in an earlier copy of this run must not stop a backup, so
  // those steps are dropped, and named in the result. Any other obstacle fails the whole copy.
  absl::StatusOr<std::vector<int64_t>> DropWhatHasNoPlace() {
    for (const auto& [step, one] : there_) latest_ = one.damaged() ? latest_ : step;
    std::vector<int64_t> gaps;
    for (const auto& [step, source] : lacking_) {
      const bool taken = there_.contains(step) && !there_.at(step).damaged();
      if (taken && (step != latest_ || !options_.overwrite)) {
        return Error(Code::kAlreadyExists, "nothing was copied: the destination has another step ",
                     step, "; copy to another run",
                     step == latest_ ? ", or replace it with --overwrite" : "");
      }
      if (step < latest_) gaps.push_back(step);
    }
    if (!gaps.empty() && copied_.present.empty())
      return Annotate(NoPlaceFor(gaps), "nothing was copied");
    for (const int64_t step : gaps) lacking_.erase(step);
    if (options_.all && copied_.present.empty() && latest_ >= 0) {
      copied_.notes.push_back(absl::StrCat("the destination had steps up to ", latest_,
                                           ", and none in common with the source"));
    }
    return gaps;
  }

  absl::Status NoPlaceFor(const std::vector<int64_t>& steps) const {
    if (steps.empty()) return absl::OkStatus();
    return Error(Code::kAlreadyExists, "the destination cannot take ", StepList(steps),
                 ", missing or damaged there, below its latest step, ", latest_,
                 "; copy that to another run");
  }

  absl::Status CopyOne(const v1::Checkpoint& listed, int64_t step) {
    const absl::StatusOr<Opened> opened = OpenSource(listed);
    if (!opened.ok()) return PassOver(listed, opened.status());
    const Opened& source = *opened;
    // First, since the save would not wait that long.
    if (const absl::Status back = source.checkpoint->BringBack(PlanVerify(*source.shards), quiet_);
        !back.ok())
      return PassOver(listed, back);
    SaveOptions options{
        .step = step,
        .overwrite = options_.overwrite,
        .progress =
            [this](uint64_t done, uint64_t total) {
              return Consult(options_.progress, done_ + done, total > 0 ? total_ : 0).ok();
            },
        .standalone = true,
        .ranks = source.summary().world_size()};
    // With no keep_last, these only tell which checkpoint is the best.
    if (source.summary().has_keep()) options.rules = source.summary().keep();
    for (const v1::Metric& metric : source.summary().metrics()) {
      options.metrics.emplace_back(metric.name(), metric.value());
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, Save::Open(to_.context(), options));
    const auto relay = std::make_shared<Relay>(*source.checkpoint, *source.shards, *to_.context());
    save->Send(relay);
    const absl::StatusOr<Report> saved = save->AwaitDurable(absl::InfiniteDuration());
    if (!saved.ok())
      return relay->source_failed() ? PassOver(listed, saved.status()) : saved.status();
    const Report& report = *saved;
    for (auto above = there_.lower_bound(step); above != there_.end();
         above = there_.erase(above)) {
      if (above->second.damaged() && !above->second.pinned()) {
        copied_.notes.push_back(
            absl::StrCat("the destination's damaged step ", above->first, " has made way"));
      }
    }
    if (source.checkpoint->info().pinned()) RETURN_IF_ERROR(to_.Pin(step, true));
    const absl::StatusOr<Opened> copy = OpenById(to_, report.id, quiet_);
    if (!copy.ok() || !SameContent(source, *copy)) {
      return Error(
          copy.ok() || absl::IsNotFound(copy.status()) ? Code::kInternal : copy.status().code(),
          "step ", step, " was saved, but ",
          copy.ok() ? "differs from its source; remove it, and upgrade the destination"
                    : absl::StrCat("cannot be compared: ", copy.status().message()));
    }
    Count(report);
    return absl::OkStatus();
  }

  void Count(const Report& one) {
    Report& sum = copied_.report;
    copied_.steps.push_back(sum.step = one.step);
    sum.id = one.id;
    sum.bytes += one.bytes;
    sum.bytes_sent += one.bytes_sent;
    sum.bytes_on_link += one.bytes_on_link;
    sum.bytes_staged += one.bytes_staged;
    if (one.bytes_sent > 0) sum.transport = one.transport;
    sum.nics.insert(one.nics.begin(), one.nics.end());
    AddNew(sum.fallbacks, one.fallbacks);
  }

  Run& from_;
  Run& to_;
  const CopyOptions& options_;
  // It only lets the caller cancel.
  const Progress quiet_ = [this](uint64_t /*done*/, uint64_t /*total*/) {
    return Consult(options_.progress).ok();
  };
  std::shared_ptr<Checkpoint> held_;  // A single one, whose bytes retention must not take.
  Listing there_;
  int64_t latest_ = -1;  // Of those that are not damaged.
  Listing lacking_;
  uint64_t total_ = 0;
  uint64_t done_ = 0;
  Copied copied_{.report = {.transport = "none"}};
  std::vector<int64_t> damaged_;
  absl::Status damage_;
};

}  // namespace

absl::StatusOr<Copied> CopyCheckpoints(Run& from, Run& to, const CopyOptions& options) {
  return Copier(from, to, options).Copy();
}

}  // namespace ckptd::client
