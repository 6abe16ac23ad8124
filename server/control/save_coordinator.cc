#include "server/control/save_coordinator.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr size_t kMaxOriginBytes = 128;

}  // namespace

SaveCoordinator::SaveCoordinator(v1::BeginSaveRequest first, const std::string& writer,
                                 SaveTarget target, const Id& id,
                                 std::shared_ptr<SaveTransaction> transaction, Charge memory,
                                 absl::Time now, Events& events)
    : first_(std::move(first)),
      target_(std::move(target)),
      id_(id),
      timeout_(absl::Milliseconds(first_.timeout_ms())),
      memory_(std::move(memory)),
      events_(events),
      transaction_(std::move(transaction)),
      last_join_(now),
      last_progress_(now) {
  summary_.set_run(first_.run());
  summary_.set_step(step());
  summary_.set_id(id_.Bytes());
  summary_.set_world_size(first_.world_size() * ranks_each());
  summary_.set_writer(Printable(writer));
  summary_.set_origin(Printable(first_.origin().substr(0, kMaxOriginBytes)));
  if (first_.has_keep()) *summary_.mutable_keep() = first_.keep();
  if (target_.previous) *summary_.mutable_previous() = *target_.previous;
  Note("begun", Level::kInfo, "has begun");
}

void SaveCoordinator::Note(const char* outcome, Level level, absl::string_view words) const {
  LogLine(level,
          absl::StrCat("save ", id_.Hex(), " of ", first_.run(), "@", step(), " by ",
                       WriterOf(summary_), " ", words),
          {{"save", id_.Hex()},
           {"run", first_.run()},
           {"step", step()},
           {"who", WriterOf(summary_)},
           {"ranks", first_.world_size()},
           {"outcome", outcome},
           {"milliseconds", absl::ToInt64Milliseconds(absl::Now() - started_)}});
}

void SaveCoordinator::Describe(v1::OverviewReply& reply) const {
  v1::OverviewReply::Save& save = *(*reply.mutable_runs())[first_.run()].add_saves();
  save.set_step(step());
  save.set_id(id_.Bytes());
  save.set_started_unix_ms(absl::ToUnixMillis(started_));
  save.set_world_size(first_.world_size());
}

absl::Status SaveCoordinator::Check(const v1::BeginSaveRequest& request) const {
  if (joined_.contains(request.rank())) {
    return Error(Code::kAborted, "rank ", request.rank(),
                 " joined the save twice; every start of a job needs a new attempt id");
  }
  const auto differ = [&](absl::string_view what, int64_t ours, int64_t theirs) {
    if (ours == theirs) return absl::OkStatus();
    return Error(Code::kFailedPrecondition, what, " is ", ours, " on rank ", first_.rank(), " and ",
                 theirs, " on rank ", request.rank());
  };
  RETURN_IF_ERROR(differ("the step", step(), request.has_step() ? request.step() : step()));
  RETURN_IF_ERROR(
      differ("the number of earlier tries of the step", first_.sequence(), request.sequence()));
  RETURN_IF_ERROR(differ("world_size", first_.world_size(), request.world_size()));
  RETURN_IF_ERROR(differ("keep_last", first_.keep_last(), request.keep_last()));
  RETURN_IF_ERROR(differ("keep_every", first_.keep().every(), request.keep().every()));
  if (first_.keep().SerializeAsString() != request.keep().SerializeAsString()) {
    return Error(Code::kFailedPrecondition, "keep_best differs between rank ", first_.rank(),
                 " and rank ", request.rank());
  }
  RETURN_IF_ERROR(differ("incremental", first_.full() ? 0 : 1, request.full() ? 0 : 1));
  RETURN_IF_ERROR(differ("overwrite", first_.overwrite() ? 1 : 0, request.overwrite() ? 1 : 0));
  if (!request.has_replaces() || request.replaces() == replaces()) return absl::OkStatus();
  return Error(Code::kAlreadyExists, "step ", step(),
               " was saved or removed by someone else meanwhile");
}

absl::Status SaveCoordinator::Join(const v1::BeginSaveRequest& request, absl::Time now) {
  if (const absl::Status checked = Check(request); !checked.ok()) Abort(checked);
  if (outcome_ && !outcome_->ok()) {
    if (request.rank() < first_.world_size()) joined_.insert(request.rank());
    lost_.erase(request.rank());
    return *outcome_;
  }
  if (transaction_ == nullptr) return Check(request);
  joined_.insert(request.rank());
  if (request.rank() == 0) {
    parents_ = ParentsIn(request);
    *summary_.mutable_metrics() = request.metrics();
    if (Id::FromBytes(request.job())) summary_.set_job(request.job());
  }
  if (request.again()) retried_.insert(request.rank());
  last_join_ = last_progress_ = now;
  return absl::OkStatus();
}

void SaveCoordinator::Overtake(SaveCoordinator& next, const v1::BeginSaveRequest& request) {
  if (transaction_ == nullptr || next.transaction_ == nullptr) return;
  if (joined_.contains(request.rank())) {
    return Abort(Error(Code::kAborted, "rank ", request.rank(), " went on to another save"));
  }
  // A retry may come late, or in vain. That is no reason to lose the later step too.
  if ((!retried_.empty() || request.again()) && step() != next.step()) {
    return (step() < next.step() ? *this : next)
        .Abort(
            Error(Code::kAborted, "another rank went on to step ", std::max(step(), next.step())));
  }
  const absl::Status differs = Check(request);
  Abort(differs);
  next.Abort(differs);
}

void SaveCoordinator::Progressed(absl::Time now) {
  if (transaction_ != nullptr) last_progress_ = now;
}

bool SaveCoordinator::Declared(int32_t rank, bool last, absl::Time now) {
  // A rank that is later than this gets only what the others do not have.
  constexpr absl::Duration kGrace = absl::Seconds(2);
  if (!last) return first_.world_size() == 1;
  declared_.insert(rank);
  first_declared_ = std::min(first_declared_, now);
  return std::cmp_equal(declared_.size(), first_.world_size()) ||
         now - first_declared_ >= std::min(kGrace, timeout_ / 4);
}

bool SaveCoordinator::Seal(int32_t rank, Waiter waiter) {
  if (outcome_) {
    waiter(*outcome_);
    return false;
  }
  if (const Waiter earlier = std::exchange(waiters_[rank], std::move(waiter))) {
    earlier(absl::UnknownError("the rank has sealed again"));
  }
  return sealed_.insert(rank).second && std::cmp_equal(sealed_.size(), first_.world_size());
}

void SaveCoordinator::Abort(const absl::Status& why) {
  if (transaction_ != nullptr) Finish(why);
}

void SaveCoordinator::GiveUp(int32_t rank, const absl::Status& why) {
  if (transaction_ == nullptr) return;
  Finish(Error(Code::kAborted, "rank ", rank, " gave up the save: ", why.message()), why.code());
}

void SaveCoordinator::StartOver(int32_t rank) {
  Abort(Error(Code::kUnavailable, "rank ", rank, " starts the save over"));
}

void SaveCoordinator::Lose(int32_t rank, absl::Duration lease, absl::Time now) {
  Abort(Error(Code::kAborted, "rank ", rank, " was lost: no sign of life for ",
              absl::FormatDuration(lease)));
  if (!outcome_ || outcome_->ok()) return;
  lost_.insert(rank);
  last_join_ = now;
}

std::string SaveCoordinator::RanksNotIn(const std::set<int32_t>& ranks) const {
  std::vector<std::string> absent;
  for (int32_t rank = 0; rank < first_.world_size() && absent.size() < kListed; ++rank) {
    if (!ranks.contains(rank)) absent.push_back(std::to_string(rank));
  }
  return (absent.size() == 1 ? "rank " : "ranks ") +
         ListSome(absent, first_.world_size() - ranks.size());
}

void SaveCoordinator::CheckDeadlines(absl::Time now) {
  if (outcome_) return;
  const auto activity = transaction_ != nullptr ? transaction_->pending().activity() : activity_;
  if (std::exchange(activity_, activity) != activity) last_progress_ = now;
  const std::string limit = absl::FormatDuration(timeout_);
  if (std::cmp_less(joined_.size(), first_.world_size())) {
    if (now - last_join_ <= timeout_) return;
    Abort(Error(Code::kAborted, RanksNotIn(joined_), " did not join the save within ", limit));
  } else if (now - last_progress_ > timeout_ && committing()) {
    overdue_ = true;
    Tell(Error(Code::kUnknown, "the server's disks have not finished the commit after ", limit));
  } else if (now - last_progress_ > timeout_) {
    Abort(Error(Code::kAborted, RanksNotIn(sealed_), " made no progress for ", limit));
  }
}

bool SaveCoordinator::Expects(absl::Time now) const {
  if (outcome_ && absl::IsUnavailable(*outcome_)) return false;  // They are to begin it anew.
  // So may they if all were lost, since then none has been told.
  const bool some_lost = !lost_.empty() && std::cmp_less(lost_.size(), first_.world_size());
  return (some_lost || std::cmp_less(joined_.size(), first_.world_size())) &&
         now - last_join_ <= std::min(2 * timeout_, absl::Hours(1));
}

std::function<absl::Status()> SaveCoordinator::StartCommit(absl::Time now) {
  last_progress_ = now;
  v1::Root header;
  header.set_keep_last(first_.keep_last());
  *header.mutable_summary() = summary_;
  header.mutable_summary()->set_created_unix_ms(absl::ToUnixMillis(absl::Now()));
  return [transaction = std::move(transaction_), header, parents = parents_] {
    return transaction->Commit(header, parents);
  };
}

void SaveCoordinator::Finish(const absl::Status& outcome, Code cause) {
  transaction_.reset();
  outcome_ = outcome;
  if (outcome.ok()) {
    Note("durable", Level::kInfo, "is durable");
    events_.SaveDurable(absl::Now() - started_);
  } else {
    Note(CauseName(cause), Level::kWarning, absl::StrCat("failed: ", outcome.message()));
    events_.Failed(Events::Stage::kSave, cause);
  }
  Tell(outcome);
}

void SaveCoordinator::Tell(const absl::Status& status) {
  for (const auto& [rank, waiter] : std::exchange(waiters_, {})) waiter(status);
}

}  // namespace ckptd::server
