#include "server/archive/archiver.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/clock.h"
#include "common/log.h"
#include "common/text.h"
#include "server/catalog/retention.h"

namespace ckptd::server {
namespace {

// To notice files that somebody else has deleted.
constexpr absl::Duration kListingInterval = absl::Hours(1);
// So that a new checkpoint does not wait behind the removal of a long run.
constexpr size_t kWithdrawnInAPass = 16;

// Null if it has been removed.
const Record* ListedIn(const Runs& runs, const v1::Summary& which) {
  const auto run = runs.find(RunKey(which.run()));
  if (run == runs.end() || !run->second.contains(which.step())) return nullptr;
  const Record& record = run->second.at(which.step());
  return record.summary.id() == which.id() ? &record : nullptr;
}

absl::Status UnlessRemoved(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

bool Archiver::GiveUpExpired() { return expired_.exchange(false) && !cancelled_.exchange(true); }

void Archiver::Work() {
  const bool sent =
      upload_.valid() && upload_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (ownership_.has_failed()) {
    cancelled_ = true;
    if (sent) upload_ = {};
    next_listing_ = next_pass_ = paused_until_ = absl::InfinitePast();
    postponed_.clear();
  }
  const absl::Time now = SteadyNow();
  if (!ownership_.IsHeld() || now < paused_until_ ||
      (!sent && now < next_pass_ && records_.changes() == changes_seen_)) {
    return;
  }
  changes_seen_ = records_.changes();
  next_pass_ = now + poll_;
  const absl::Status outcome = Pass();
  if (outcome.ok()) {
    pauses_.Reset();
  } else {
    // A change that has failed may have been made.
    next_listing_ = next_pass_ = absl::InfinitePast();
    paused_until_ = SteadyNow() + pauses_.Next();
  }
  if (!absl::IsCancelled(outcome)) RecordStall(outcome);
}

absl::Status Archiver::Pass() {
  if (SteadyNow() >= next_listing_ || index_term_ != ownership_.term()) {
    if (std::exchange(index_term_, ownership_.term()) != index_term_) index_ = {};
    RETURN_IF_ERROR(index_.Read(archive_));
    next_listing_ = SteadyNow() + kListingInterval;
  }
  ASSIGN_OR_RETURN(const ArchiveRecords::Snapshot snapshot, records_.TakeSnapshot());
  const ArchivePlan plan = PlanArchive(snapshot, index_, records_.archive_state().began_empty());
  conflicts_ = plan.conflicts;
  RETURN_IF_ERROR(UpdateCatalog(plan));
  RETURN_IF_ERROR(UpdatePins(plan));
  if (upload_.valid() && upload_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    next_pass_ = absl::InfinitePast();
    return FinishUpload(snapshot.runs);
  }
  if (upload_.valid()) {
    WatchUpload(snapshot.runs);
  } else {
    RETURN_IF_ERROR(StartUpload(plan));
  }
  RETURN_IF_ERROR(Clean(plan));
  return Withdraw(plan);
}

absl::Status Archiver::CheckHeld() {
  return ownership_.IsHeld() ? absl::OkStatus() : absl::CancelledError("it may be another's now");
}

absl::Status Archiver::Write(const std::string& path, const std::string& bytes) {
  RETURN_IF_ERROR(CheckHeld());
  RETURN_IF_ERROR(archive_.rclone().Write(path, bytes));
  index_.files[path] = bytes.size();
  return archive_.rclone().Sync();
}

absl::Status Archiver::Delete(const std::vector<std::string>& paths) {
  if (paths.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckHeld());
  RETURN_IF_ERROR(archive_.rclone().Delete(paths));
  for (const std::string& path : paths) index_.files.erase(path);
  return archive_.rclone().Sync();
}

absl::Status Archiver::UpdateCatalog(const ArchivePlan& plan) {
  for (const v1::Summary& one : plan.to_unmark)
    RETURN_IF_ERROR(UnlessRemoved(records_.MarkNotArchived(one)));
  for (const v1::Summary& one : plan.incomplete)
    RETURN_IF_ERROR(UnlessRemoved(records_.MarkIncomplete(one)));
  for (const v1::Root* entry : plan.to_mark)
    RETURN_IF_ERROR(UnlessRemoved(records_.MarkArchived(*entry)));
  for (const v1::Root* entry : plan.to_adopt) {
    RETURN_IF_ERROR(CheckHeld());
    RETURN_IF_ERROR(
        records_.Adopt(*entry, index_.files.contains(ArchivedPinPath(entry->summary()))));
    // Before the older ones are listed, or retention would count it as kept.
    if (index_.incomplete.contains(entry->summary().id()))
      RETURN_IF_ERROR(UnlessRemoved(records_.MarkIncomplete(entry->summary())));
  }
  if (!plan.to_adopt.empty()) {
    Log(Level::kInfo, "the archive ", archive_.name(), " has ", plan.to_adopt.size(),
        " more checkpoints");
  }
  if (!plan.to_evict.empty()) records_.Evict(plan.to_evict);
  for (const v1::Summary& one : plan.to_forget) RETURN_IF_ERROR(records_.ForgetRemoved(one));
  if (!plan.to_forget.empty()) next_pass_ = absl::InfinitePast();
  if (records_.archive_state().read()) return absl::OkStatus();
  return records_.ChangeArchiveState([](v1::ArchiveState& state) { state.set_read(true); });
}

absl::Status Archiver::UpdatePins(const ArchivePlan& plan) {
  for (const v1::Summary& one : plan.to_pin) RETURN_IF_ERROR(Write(ArchivedPinPath(one), "\n"));
  std::vector<std::string> paths(plan.to_unpin.size());
  std::ranges::transform(plan.to_unpin, paths.begin(), ArchivedPinPath);
  return Delete(paths);
}

void Archiver::WatchUpload(const Runs& runs) {
  if (ListedIn(runs, sending_) == nullptr) {
    cancelled_ = true;
    return;
  }
  expired_ = std::ranges::any_of(Expired(runs.at(RunKey(sending_.run()))), [&](const Removal& one) {
    return one.summary.id() == sending_.id();
  });
}

absl::Status Archiver::StartUpload(const ArchivePlan& plan) {
  // While saves outrun the archive, there is always a latest one to send.
  std::vector<const v1::Summary*> queue;
  for (const ArchivePlan::Summaries* some :
       {kept_go_first_ ? &plan.kept : &plan.latest, kept_go_first_ ? &plan.latest : &plan.kept,
        &plan.others}) {
    for (const v1::Summary& one : *some) queue.push_back(&one);
  }
  std::erase_if(postponed_, [&](const auto& at) {
    return std::ranges::count(queue, at.first, &v1::Summary::id) == 0;
  });
  const auto next = std::ranges::find_if(queue, [&](const v1::Summary* one) {
    return !postponed_.contains(one->id()) || postponed_.at(one->id()).until <= SteadyNow();
  });
  if (next == queue.end()) return absl::OkStatus();
  const v1::Summary& summary = **next;
  kept_go_first_ = std::ranges::count(plan.latest, summary.id(), &v1::Summary::id) > 0;

  v1::FindRequest request = RequestFor(summary.run(), std::nullopt);
  request.set_id(summary.id());
  absl::StatusOr<Catalog::Found> found = catalog_.Find(request);
  if (!found.ok()) {
    Postpone(summary, found.status());
    return absl::OkStatus();
  }
  v1::Root entry = found->reader->manifest().root();
  entry.clear_parts();
  entry.set_archived_by(records_.store_id());
  RETURN_IF_ERROR(Write(PendingEntryPath(summary), EncodeEntry(entry)));
  PacksToSend packs = PacksFor(entry, index_);
  index_.pending[summary.id()] = std::move(entry);
  index_.torn.erase(PendingEntryPath(summary));
  {
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(sending_, summary).id() != summary.id()) packs_sent_.clear();
    std::erase_if(packs.packs, [&](uint32_t pack) {
      mutex_.AssertHeld();
      return packs.if_wrong.contains(pack) && packs_sent_.contains(pack);
    });
  }
  cancelled_ = expired_ = false;
  upload_ = std::async(std::launch::async, &Archiver::Send, this, *std::move(found), packs);
  return absl::OkStatus();
}

Archiver::Sent Archiver::Send(Catalog::Found found, const PacksToSend& packs) {
  const CancelCheck cancel_check = [this] {
    return cancelled_ ? absl::CancelledError() : absl::OkStatus();
  };
  const PackSent sent = [this](uint32_t pack) {
    const absl::MutexLock lock(&mutex_);
    packs_sent_.insert(pack);
  };
  absl::Status status = records_.SendPacks(*found.reader, packs, sent, cancel_check);
  if (status.ok()) status = archive_.SendManifest(found.reader->manifest(), cancel_check);
  if (status.ok()) status = archive_.rclone().Sync();
  if (status.ok()) return {std::move(found), status};
  if (absl::IsDataLoss(status) && catalog_.cluster_node() == nullptr) {
    found.reader->NoteDamage();
    found.assess(false).IgnoreError();
  }
  return {{}, status};
}

absl::Status Archiver::FinishUpload(const Runs& runs) {
  const Sent sent = upload_.get();
  expired_ = false;
  const Record* record = ListedIn(runs, sending_);
  if (!sent.status.ok() || record == nullptr) {
    next_listing_ = absl::InfinitePast();
    Postpone(sending_, sent.status);
    return absl::OkStatus();
  }
  const v1::Root entry =
      index_.pending.contains(sending_.id()) ? index_.pending.at(sending_.id()) : v1::Root();
  if (!entry.has_summary()) return absl::CancelledError("its pending entry has gone");
  index_.files[ArchivedManifestPath(sending_)] = sent.found.reader->manifest().file_bytes();
  for (const v1::PackRef& pack : entry.packs())
    index_.files[ArchivedPackPath(pack.id())] = pack.length();
  if (record->pinned) RETURN_IF_ERROR(Write(ArchivedPinPath(sending_), "\n"));
  RETURN_IF_ERROR(Write(ArchivedEntryPath(sending_), EncodeEntry(entry)));
  index_.entries[sending_.id()] = entry;
  index_.incomplete.erase(sending_.id());
  index_.unreadable.erase(ArchivedEntryPath(sending_));
  postponed_.erase(sending_.id());
  Log(Level::kInfo, Label(sending_.run(), sending_.step()), " is in the archive");
  return UnlessRemoved(records_.MarkArchived(entry));
}

void Archiver::Postpone(const v1::Summary& which, const absl::Status& why) {
  next_pass_ = absl::InfinitePast();
  Postponed& postponed =
      postponed_.try_emplace(which.id(), Postponed{.pauses = Backoff({poll_, 60 * poll_})})
          .first->second;
  postponed.until = SteadyNow() + postponed.pauses.Next();
  if (why.ok() || absl::IsCancelled(why) || absl::IsNotFound(why)) return;
  postponed.why =
      absl::StrCat("cannot archive ", Label(which.run(), which.step()), ": ", why.message());
}

absl::Status Archiver::Withdraw(const ArchivePlan& plan) {
  for (size_t at = 0; at < std::min(plan.to_withdraw.size(), kWithdrawnInAPass); ++at) {
    next_pass_ = absl::InfinitePast();
    const v1::Summary summary = plan.to_withdraw[at]->summary();
    RETURN_IF_ERROR(Write(PendingEntryPath(summary), EncodeEntry(*plan.to_withdraw[at])));
    RETURN_IF_ERROR(CheckHeld());
    RETURN_IF_ERROR(archive_.rclone().DeleteOne(ArchivedEntryPath(summary)));
    RETURN_IF_ERROR(archive_.rclone().Sync());
    index_.files.erase(ArchivedEntryPath(summary));
    index_.pending[summary.id()] = std::move(index_.entries.extract(summary.id()).mapped());
    Log(Level::kInfo, Label(summary.run(), summary.step()), " has left the archive");
  }
  return absl::OkStatus();
}

absl::Status Archiver::Clean(const ArchivePlan& plan) {
  ArchivePlan::Entries cleaned = plan.to_clean;
  std::erase_if(cleaned, [&](const v1::Root* entry) {
    return upload_.valid() && entry->summary().id() == sending_.id();
  });
  RETURN_IF_ERROR(Delete(GarbageOf(cleaned, index_)));
  std::vector<std::string> paths(index_.torn.begin(), index_.torn.end());
  for (const v1::Root* entry : cleaned) paths.push_back(PendingEntryPath(entry->summary()));
  RETURN_IF_ERROR(Delete(paths));
  index_.torn.clear();
  for (const v1::Root* entry : cleaned) index_.pending.erase(std::string(entry->summary().id()));
  return absl::OkStatus();
}

void Archiver::RecordStall(const absl::Status& outcome) {
  std::string stall(outcome.message());
  for (const auto& [id, postponed] : postponed_) stall = stall.empty() ? postponed.why : stall;
  if (stall.empty() && !conflicts_.empty()) {
    stall = absl::StrCat("the store and the archive have different runs named ",
                         ListSome(conflicts_, conflicts_.size()),
                         ", which are left alone; copy the store's to another name, and remove it");
  }
  if (stall.empty() && !index_.unreadable.empty()) {
    stall = absl::StrCat("the archive's ", *index_.unreadable.begin(),
                         " is damaged, and so is its manifest; put them back, or delete them");
  }
  stall = Printable(stall);
  if (records_.archive_state().stall() == stall) return;
  if (!stall.empty()) Log(Level::kWarning, stall);
  records_.ChangeArchiveState([&](auto& state) { state.set_stall(stall); }).IgnoreError();
}

}  // namespace ckptd::server
