// What changes a single server's manifest directory: commits, removals, retention, pins and marks.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/log.h"
#include "common/status.h"
#include "server/catalog/audit_log.h"
#include "server/catalog/local/file_catalog.h"
#include "server/catalog/local/recovery.h"
#include "server/catalog/retention.h"

namespace ckptd::server {

absl::StatusOr<std::shared_ptr<AtomicFile>> FileCatalog::CreateManifest(const Id& save,
                                                                        bool durably) {
  const std::string path = PathOf(save.Hex() + kTemporarySuffix);
  // Its name has to outlast the save's packs, so Discard removes it.
  ASSIGN_OR_RETURN(std::shared_ptr<AtomicFile> file,
                   AtomicFile::Create(directory_, path, AtomicFile::Leftover::kKeep));
  if (!durably) return file;
  RETURN_IF_ERROR(file->file()->Sync());
  if (absl::Status synced = Sync(""); !synced.ok()) {
    directory_.Remove(path).IgnoreError();  // A frozen catalog would keep it.
    return synced;
  }
  return file;
}

absl::Status FileCatalog::Commit(AtomicFile& file, Finished save) {
  v1::Root& root = save.manifest.root;
  {
    const absl::MutexLock lock(&mutex_);
    const absl::StatusOr<Record*> old =
        Lookup(RequestFor(root.summary().run(), root.summary().step()));
    root.set_generation(old.ok() ? (*old)->generation + 1 : 0);
  }
  Record record{.summary = root.summary(),
                .generation = root.generation(),
                .keep_last = root.keep_last(),
                .file = ManifestName(root.summary()),
                .packs = std::make_shared<PackHolds>(std::move(save.packs)),
                .space = std::make_shared<Charge>(std::move(save.space))};
  AccountFor(root, packs_);
  record.space->Set(0);
  RETURN_IF_ERROR(WriteManifest(*file.file(), std::move(save.manifest)));
  ASSIGN_OR_RETURN(const uint64_t size, file.file()->Size());
  RETURN_IF_ERROR(record.space->Add(size));
  RETURN_IF_ERROR(file.Sync());
  const std::string key = RunKey(record.summary.run());
  const RunLocks::Lock run_lock = run_locks_.Take(key);
  return Publish(key, file, std::move(record), save);
}

absl::Status FileCatalog::Publish(const std::string& key, AtomicFile& file, Record record,
                                  const Finished& save) {
  const v1::Summary summary = record.summary;
  std::vector<Removal> superseded;
  {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(frozen_);
    const Steps& steps = StepsOf(key);
    RETURN_IF_ERROR(CheckHistory(steps, summary.run(), save.parents));
    RETURN_IF_ERROR(CheckTarget(steps, summary.run(), {summary.step(), save.replaces}));
    superseded = Superseded(steps, summary, save.replaces, save.parents);
  }
  absl::Status status = file.Publish(PathOf(record.file));
  if (!file.renamed() && (absl::IsResourceExhausted(status) || absl::IsUnavailable(status)))
    return status;
  status = Freeze(key, status);
  if (!status.ok()) return Error(Code::kUnknown, "the outcome is unknown: ", status.message());

  absl::ReleasableMutexLock lock(&mutex_);
  Record& current = runs_[key][summary.step()];
  std::swap(current, record);
  ++changes_;
  lock.Release();
  if (!record.file.empty()) {
    LogRemoval(superseded.front());
    record.keep_files = superseded.front().keep_files;
    superseded.erase(superseded.begin());
    const bool unreadable = !record.damage.empty();
    current.replaced = std::move(record.replaced);
    current.replaced.push_back(std::make_shared<Record>(std::move(record)));
    // A restart would prefer an unreadable manifest, whose generation it cannot tell.
    if (status = DropReplaced(key, current); !status.ok() && unreadable) {
      return Error(Code::kUnknown, "cannot remove the damaged manifest: ", status.message());
    }
  }
  status = Drop(key, [&](const Steps& /*steps*/) { return superseded; }).status();
  if (!status.ok()) Log(Level::kWarning, "cannot remove a superseded step: ", status.message());
  Retain(key);
  return absl::OkStatus();
}

absl::Status FileCatalog::Freeze(const std::string& key, const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  if (frozen_.ok() && !cause.ok()) {
    frozen_ =
        Error(Code::kUnavailable, "the store is read-only until ckptd restarts: ", cause.message());
    tombstones_.KeepAll();
    frozen_packs_ = packs_.HoldAll();
    Log(Level::kError, frozen_.message());
  }
  if (!frozen_.ok()) uncertain_.insert(key);
  return frozen_;
}

// Runs share the directory, so the failure of another's sync puts this one's change in doubt too.
absl::Status FileCatalog::Sync(const std::string& key) {
  return Freeze(key, directory_.SyncDirectory(directory_.path()));
}

// A change may fail and happen all the same. Retention must not count that checkpoint as kept.
absl::Status FileCatalog::CheckGone(const std::string& name, const absl::Status& changed) {
  if (changed.ok()) return changed;
  const absl::StatusOr<std::vector<std::string>> left = directory_.List(directory_.path());
  return left.ok() && std::ranges::count(*left, name) == 0 ? absl::OkStatus() : changed;
}

absl::Status FileCatalog::MakeTombstone(const Record& record) {
  if (record.keep_files) {
    return CheckGone(record.file,
                     directory_.Rename(PathOf(record.file), PathOf(record.file + kSetAsideSuffix)));
  }
  const absl::Status changed =
      directory_.Rename(PathOf(record.file), PathOf(TombstoneName(record.summary)));
  if (!absl::IsResourceExhausted(changed)) return CheckGone(record.file, changed);
  // Without a tombstone, a crash leaves its packs set aside, and the archive brings it back.
  if (!MayBeArchived(record)) return CheckGone(record.file, directory_.Remove(PathOf(record.file)));
  return CheckGone(record.file,
                   Error(Code::kResourceExhausted, "cannot record the removal for the archive: ",
                         changed.message(), "; free a few KB of that disk first"));
}

bool FileCatalog::MayBeArchived(const Record& record) const {
  return options_.archive != nullptr || record.archived || record.only_archived;
}

void FileCatalog::Release(const std::string& key, const Record& record) {
  const absl::MutexLock lock(&unlisted_mutex_);
  ++changes_;
  if (record.keep_files) {
    aside_packs_.insert(aside_packs_.end(), record.packs->begin(), record.packs->end());
    aside_ids_.insert(record.summary.id());
  } else {
    PackHolds holds = *record.packs;
    if (MayBeArchived(record)) {
      Removed& removed = removed_[record.summary.id()] = {record.summary, EntryBeside(record.file)};
      if (record.only_archived) removed.readers = record.packs;
      holds.push_back(removed.keeps_tombstone);
    }
    tombstones_.Add(PathOf(TombstoneName(record.summary)), key, holds);
  }
  if (record.damaged) tombstones_.Add(PathOf(DamageMarkName(record.summary)), key);
}

absl::Status FileCatalog::DropReplaced(const std::string& key, Record& record) {
  if (record.replaced.empty()) return absl::OkStatus();
  for (const auto& older : record.replaced) RETURN_IF_ERROR(MakeTombstone(*older));
  RETURN_IF_ERROR(Sync(key));
  for (const auto& older : std::exchange(record.replaced, {})) Release(key, *older);
  return absl::OkStatus();
}

// Its name appears only once it is synced, since start-up believes that name. A checkpoint's own
// temporary name would say that its packs are garbage.
absl::Status FileCatalog::PublishFile(const std::string& key, const std::string& name,
                                      const std::function<absl::Status(File& file)>& fill) {
  const Id temporary = Id::Random();
  const absl::StatusOr<std::shared_ptr<AtomicFile>> file = CreateManifest(temporary, false);
  absl::Status made = file.status();
  if (made.ok()) made = fill(*(*file)->file());
  if (made.ok()) made = (*file)->Publish(PathOf(name));
  if (file.ok() && (*file)->renamed()) return Freeze(key, made);
  Discard(temporary);
  return made;
}

absl::Status FileCatalog::PublishFile(const std::string& key, const std::string& name,
                                      absl::string_view text) {
  return PublishFile(key, name, [&](File& file) {
    return text.empty() ? absl::OkStatus() : WriteString(file, 0, text);
  });
}

absl::StatusOr<std::string> FileCatalog::AnnounceRemovals(const std::string& key,
                                                          const Steps& steps,
                                                          const std::vector<Removal>& removals) {
  std::string lines;
  for (const Removal& removal : removals) {
    const Record& record = steps.at(removal.summary.step());
    for (const auto& older : record.replaced) absl::StrAppend(&lines, older->file, "\n");
    absl::StrAppend(&lines, record.file, "\n");
  }
  const std::string name = Id::Random().Hex() + kRewindSuffix;
  RETURN_IF_ERROR(PublishFile(key, name, lines));
  return PathOf(name);
}

absl::StatusOr<uint64_t> FileCatalog::Drop(
    const std::string& key,
    const std::function<absl::StatusOr<std::vector<Removal>>(const Steps& steps)>& choose,
    bool all_or_none) {
  absl::ReleasableMutexLock choosing(&mutex_);
  RETURN_IF_ERROR(frozen_);
  ASSIGN_OR_RETURN(const std::vector<Removal> removals, choose(StepsOf(key)));
  if (removals.empty()) return 0;
  Steps& steps = runs_[key];
  for (const Removal& removal : removals) steps.at(removal.summary.step()).leaving = true;
  choosing.Release();

  const absl::StatusOr<std::string> announced =
      all_or_none && removals.size() > 1 ? AnnounceRemovals(key, steps, removals) : std::string();
  absl::Status status = announced.status();
  size_t done = 0;
  for (; status.ok() && done < removals.size(); ++done) {
    Record& record = steps.at(removals[done].summary.step());
    record.keep_files = removals[done].keep_files;
    status = DropReplaced(key, record);  // Or the older manifest would come back.
    if (status.ok()) status = MakeTombstone(record);
    if (!status.ok()) break;
    LogRemoval(removals[done]);
  }
  if (done > 0) status.Update(Sync(key));
  if (!announced.value_or("").empty()) {
    status = Freeze(key, status);  // Only a restart can finish it.
    if (status.ok()) tombstones_.Add(*announced, key);
  }

  const absl::MutexLock lock(&mutex_);
  for (size_t at = 0; at < removals.size(); ++at) {
    const auto record = steps.find(removals[at].summary.step());
    record->second.leaving = false;
    if (at < done) Release(key, steps.extract(record).mapped());
  }
  if (steps.empty()) runs_.erase(key);
  RETURN_IF_ERROR(status);
  return done;
}

void FileCatalog::Retain(const std::string& key) {
  const auto expired = [&](const Steps& steps) {
    mutex_.AssertHeld();
    owed_.erase(key);
    std::vector<Removal> removals = Expired(steps);
    const auto spared = [&](const Removal& removal) {
      const Record& record = steps.at(removal.summary.step());
      return record.packs.use_count() > 1 || options_.clock() < record.retain_until;
    };
    if (std::erase_if(removals, spared) > 0) owed_.insert(key);
    return removals;
  };
  const absl::Status status = Drop(key, expired).status();
  const absl::MutexLock lock(&mutex_);
  if (status.ok() || !frozen_.ok()) return;
  if (absl::IsUnavailable(status)) {
    owed_.insert(key);
  } else {  // The run's next commit tries again.
    Log(Level::kWarning, "retention failed: ", status.message());
  }
}

void FileCatalog::Tidy() {
  absl::ReleasableMutexLock lock(&mutex_);
  const std::set<std::string> owed = owed_;
  lock.Release();
  for (const std::string& key : owed) {
    if (const RunLocks::Lock run_lock = run_locks_.TryTake(key)) Retain(key);
  }
  TidyRetrievals();
  tombstones_.Sweep();
}

absl::StatusOr<uint64_t> FileCatalog::Remove(const v1::RemoveRequest& request,
                                             const std::string& who) {
  std::string key = RunKey(request.run());
  if (request.run().empty()) {
    const auto has_id = [&](const auto& at) { return at.second.summary.id() == request.id(); };
    const absl::MutexLock lock(&mutex_);
    const auto run = std::ranges::find_if(
        runs_, [&](const auto& at) { return std::ranges::any_of(at.second, has_id); });
    if (run == runs_.end()) return frozen_.ok() ? NoCheckpoint(request.id()) : frozen_;
    key = run->first;
  }
  RunLocks::Lock run_lock = run_locks_.Take(key);
  std::vector<Id> packs;
  const auto choose = [&](const Steps& steps) -> absl::StatusOr<std::vector<Removal>> {
    ASSIGN_OR_RETURN(std::vector<Removal> removals, Requested(steps, request, who));
    for (const Removal& removal : removals) {
      for (const PackHold& pack : *steps.at(removal.summary.step()).packs)
        packs.push_back(pack->id);
    }
    return removals;
  };
  absl::StatusOr<uint64_t> removed = Drop(key, choose, request.has_after());
  run_lock.reset();
  tombstones_.SweepRun(key);
  packs_.Collect(packs);  // Tidy may have taken their tombstones first, and still be deleting.
  return removed;
}

absl::Status FileCatalog::Pin(const std::string& run, int64_t step, bool pinned) {
  const RunLocks::Lock run_lock = run_locks_.Take(RunKey(run));
  absl::ReleasableMutexLock finding(&mutex_);
  RETURN_IF_ERROR(frozen_);
  ASSIGN_OR_RETURN(Record* const record, Lookup(RequestFor(run, step)));
  finding.Release();
  // An earlier call may have failed half way, so the disk is changed whatever the record says.
  const std::string name = PinName(record->summary);
  if (pinned) {
    RETURN_IF_ERROR(PublishFile(RunKey(run), name, ""));
  } else {
    RETURN_IF_ERROR(CheckGone(name, directory_.Remove(PathOf(name))));
    RETURN_IF_ERROR(Sync(RunKey(run)));
  }
  const absl::MutexLock lock(&mutex_);
  record->pinned = pinned;
  ++changes_;
  return absl::OkStatus();
}

void FileCatalog::NoteScrubbed(const v1::Summary& which, bool whole) {
  SetDamaged(which, !whole);
  MendManifestIn(directory_, ManifestName(which));
}

void FileCatalog::NoteDiskLost() {
  if (!packs_.volumes().CheckAllSound().ok()) return;  // Another may have what is missing.
  std::vector<v1::Summary> lost;
  absl::ReleasableMutexLock lock(&mutex_);
  for (const auto& [key, steps] : runs_) {
    for (const auto& [step, record] : steps) {
      if (!record.damaged && !record.only_archived &&
          std::ranges::any_of(*record.packs, [](const PackHold& pack) { return !pack->present; }))
        lost.push_back(record.summary);
    }
  }
  lock.Release();
  for (const v1::Summary& summary : lost) SetDamaged(summary, true);
}

std::string FileCatalog::SetDamaged(const v1::Summary& which, bool damaged) {
  const RunLocks::Lock run_lock = run_locks_.Take(RunKey(which.run()));
  absl::ReleasableMutexLock lock(&mutex_);
  const absl::StatusOr<Record*> record = Lookup(which);
  const bool changed = record.ok() && std::exchange((*record)->damaged, damaged) != damaged;
  std::string advice = SoundStepAdvice(StepsOf(RunKey(which.run())), which.step());
  lock.Release();
  if (!changed) return advice;
  ++changes_;
  // It is not synced, since the next read would find the damage again.
  const std::string mark = PathOf(DamageMarkName(which));
  (damaged ? directory_.Create(mark, Disk::Mode::kBuffered).status() : directory_.Remove(mark))
      .IgnoreError();
  Log(damaged ? Level::kError : Level::kInfo, Label(which.run(), which.step()),
      damaged ? " is marked as damaged; " + advice : " is whole again");
  return advice;
}

}  // namespace ckptd::server
