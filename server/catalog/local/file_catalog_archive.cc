// What a single server's catalog does for an archive.
//
// A checkpoint that the archive has also has an entry in the manifest directory. With the entry
// alone, the checkpoint is only in the archive, and the entry proves that the packs which it names
// are garbage unless others use them. So eviction removes the manifest and then the packs, and
// bringing back installs the packs and then the manifest.
#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/log.h"
#include "server/catalog/local/file_catalog.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {

absl::Status FileCatalog::LoadArchiveState() {
  const absl::MutexLock lock(&mutex_);
  const absl::Status read =
      ReadJson(directory_, PathOf(kArchiveStateFile), archive_state_).status();
  return absl::IsUnavailable(read) ? read : absl::OkStatus();
}

v1::ArchiveState FileCatalog::archive_state() {
  const absl::MutexLock lock(&mutex_);
  return archive_state_;
}

absl::Status FileCatalog::ChangeArchiveState(const std::function<void(v1::ArchiveState&)>& change) {
  const RunLocks::Lock file_lock = run_locks_.Take(kArchiveStateFile);
  v1::ArchiveState state = archive_state();
  const std::string before = state.SerializeAsString();
  change(state);
  if (state.SerializeAsString() == before) return absl::OkStatus();
  RETURN_IF_ERROR(PublishFile("", kArchiveStateFile, ToJson(state)));
  const absl::MutexLock lock(&mutex_);
  archive_state_ = std::move(state);
  return absl::OkStatus();
}

absl::StatusOr<ArchiveRecords::Snapshot> FileCatalog::TakeSnapshot() {
  Snapshot snapshot{.stores = {id_}};
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  for (const auto& [key, steps] : runs_) {
    for (const auto& [step, record] : steps) {
      snapshot.runs[key][step] = {
          .summary = record.summary,
          .keep_last = record.keep_last,
          .pinned = record.pinned,
          .suspect = IsSuspect(record),
          .damaged = record.damaged,
          .damage = record.damage,
          .archived = record.archived,
          .only_archived = record.only_archived,
          .on_disks = !record.only_archived || retrievals_.contains(record.summary.id())};
    }
  }
  const absl::MutexLock unlisted(&unlisted_mutex_);
  for (const auto& [id, removed] : removed_) {
    if (removed.readers.expired()) {
      snapshot.removed[id] = removed.summary;
    } else {
      snapshot.others.insert(id);
    }
  }
  snapshot.others.insert(aside_ids_.begin(), aside_ids_.end());
  return snapshot;
}

absl::Status FileCatalog::SendPacks(const CheckpointReader& reader, const PacksToSend& packs,
                                    const PackSent& sent, const CancelCheck& cancel_check) {
  return options_.archive->SendPacks(reader.manifest(), packs, packs_, sent, cancel_check);
}

absl::Status FileCatalog::MarkArchived(const v1::Root& entry) {
  const std::string key = RunKey(entry.summary().run());
  const RunLocks::Lock run_lock = run_locks_.Take(key);
  ASSIGN_OR_RETURN(Record* const record, LookupToChange(entry.summary()));
  RETURN_IF_ERROR(PublishFile(key, EntryName(entry.summary()), EncodeEntry(entry)));
  const absl::MutexLock lock(&mutex_);
  record->archived = true;
  if (record->damage.empty()) return absl::OkStatus();
  record->summary = entry.summary();
  record->generation = entry.generation();
  record->keep_last = entry.keep_last();
  if (!record->only_archived) return absl::OkStatus();
  record->damage.clear();  // It was the entry that could not be read.
  record->damaged = false;
  return absl::OkStatus();
}

absl::Status FileCatalog::MarkNotArchived(const v1::Summary& which) {
  const std::string key = RunKey(which.run());
  const RunLocks::Lock run_lock = run_locks_.Take(key);
  ASSIGN_OR_RETURN(Record* const record, LookupToChange(which));
  if (record->only_archived) return absl::OkStatus();
  {
    const absl::MutexLock lock(&mutex_);
    record->archived = false;
  }
  RETURN_IF_ERROR(directory_.Remove(PathOf(EntryName(which))));
  return Sync(key);
}

absl::Status FileCatalog::MarkIncomplete(const v1::Summary& which) {
  SetDamaged(which, true);
  return absl::OkStatus();
}

absl::Status FileCatalog::Adopt(const v1::Root& entry, bool pinned) {
  const v1::Summary& summary = entry.summary();
  const std::string key = RunKey(summary.run());
  const RunLocks::Lock run_lock = run_locks_.Take(key);
  {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(frozen_);
    if (StepsOf(key).contains(summary.step())) return absl::OkStatus();
  }
  if (pinned) RETURN_IF_ERROR(PublishFile(key, PinName(summary), ""));
  RETURN_IF_ERROR(PublishFile(key, EntryName(summary), EncodeEntry(entry)));
  const absl::MutexLock lock(&mutex_);
  runs_[key][summary.step()] = {.summary = summary,
                                .generation = entry.generation(),
                                .keep_last = entry.keep_last(),
                                .file = EntryName(summary),
                                .packs = std::make_shared<PackHolds>(),
                                .space = std::make_shared<Charge>(),
                                .pinned = pinned,
                                .archived = true,
                                .only_archived = true,
                                .adopted = true};
  return absl::OkStatus();
}

absl::Status FileCatalog::ForgetRemoved(const v1::Summary& which) {
  absl::ReleasableMutexLock finding(&unlisted_mutex_);
  const auto found = removed_.find(which.id());
  const std::string entry = found == removed_.end() ? "" : found->second.entry;
  finding.Release();
  // Without the tombstone, its entry would bring it back.
  if (!entry.empty()) {
    RETURN_IF_ERROR(directory_.Remove(PathOf(entry)));
    RETURN_IF_ERROR(Sync(""));
  }
  const absl::MutexLock lock(&unlisted_mutex_);
  removed_.erase(which.id());
  return absl::OkStatus();
}

bool FileCatalog::Evict(std::span<const v1::Summary> which) {
  bool any = false;
  for (const v1::Summary& summary : which) any = EvictOne(summary).ok() || any;
  packs_.Collect();
  return any;
}

absl::Status FileCatalog::EvictOne(const v1::Summary& which) {
  const std::string key = RunKey(which.run());
  const RunLocks::Lock run_lock = run_locks_.Take(key);
  ASSIGN_OR_RETURN(Record* const record, LookupToChange(which));
  RETURN_IF_ERROR(DropReplaced(key, *record));
  {
    const absl::MutexLock lock(&mutex_);
    const bool is_read = record->packs.use_count() > 1;
    if (!record->archived || (is_read && (!record->damaged || record->only_archived)))
      return absl::UnavailableError("it is in use");
    if (record->only_archived) {
      const auto found = retrievals_.find(which.id());
      if (found == retrievals_.end() || found->second->IsWorking())
        return absl::UnavailableError("nothing of it can leave now");
      record->packs = std::make_shared<PackHolds>();
      retrievals_.erase(found);
      return absl::OkStatus();
    }
    record->leaving = true;
  }
  absl::Status status = directory_.Remove(PathOf(DamageMarkName(which)));
  if (status.ok()) status = CheckGone(record->file, directory_.Remove(PathOf(record->file)));
  const bool gone = status.ok();
  if (gone) status = Sync(key);
  const absl::MutexLock lock(&mutex_);
  record->leaving = false;
  if (!gone) return status;
  Log(Level::kInfo, Label(which.run(), which.step()),
      record->damaged ? " was damaged here, and" : "", " is only in the archive now");
  record->only_archived = true;
  record->file = EntryName(which);
  record->packs = std::make_shared<PackHolds>();
  record->space = std::make_shared<Charge>();
  record->parts.reset();
  record->damaged = false;
  record->damage.clear();
  ++changes_;
  return status;
}

absl::StatusOr<Catalog::Found> FileCatalog::FindInArchive(const v1::Summary& which) {
  absl::ReleasableMutexLock looking(&mutex_);
  const auto known = retrievals_.find(which.id());
  std::shared_ptr<Retrieval> retrieval = known == retrievals_.end() ? nullptr : known->second;
  looking.Release();
  if (retrieval == nullptr) {
    absl::StatusOr<Manifest> manifest = archived_manifests_.Open(which);
    if (absl::IsDataLoss(manifest.status())) {
      return Error(Code::kDataLoss, Label(which.run(), which.step()),
                   " is damaged: ", manifest.status().message(), "; ", SetDamaged(which, true));
    }
    RETURN_IF_ERROR(manifest.status());
    retrieval = std::make_shared<Retrieval>(*std::move(manifest), *options_.archive, packs_);
  }

  const absl::MutexLock lock(&mutex_);
  const absl::StatusOr<Record*> record = Lookup(which);
  if (!record.ok() || (*record)->leaving || !(*record)->only_archived)
    return Error(Code::kUnavailable, Label(which.run(), which.step()), " has just changed");
  const auto [at, added] = retrievals_.try_emplace(which.id(), retrieval);
  if (added) (*record)->packs = std::make_shared<PackHolds>(retrieval->holds());
  Found found = ForReader(Describe(**record, which.run()), at->second->manifest(), (*record)->packs,
                          (*record)->ShareParts());
  found.reader->ReadOnlyIf(std::bind_front(&Retrieval::IsReady, at->second));
  found.bring_back = std::bind_front(&Retrieval::Want, at->second);
  return found;
}

absl::Status FileCatalog::FinishRetrieval(const Retrieval& retrieval) {
  const Manifest& manifest = retrieval.manifest();
  const v1::Summary& summary = manifest.root().summary();
  const std::string key = RunKey(summary.run());
  const RunLocks::Lock run_lock = run_locks_.TryTake(key);
  if (run_lock == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(Record* const record, LookupToChange(summary));
  {
    const absl::MutexLock lock(&mutex_);
    const auto current = retrievals_.find(summary.id());
    if (current == retrievals_.end() || current->second.get() != &retrieval)
      return absl::OkStatus();
  }
  RETURN_IF_ERROR(directory_.Remove(PathOf(DamageMarkName(summary))));
  RETURN_IF_ERROR(PublishFile(key, ManifestName(summary), [&](File& file) {
    return manifest.CopyTo(std::bind_front(&File::Write, &file));
  }));
  Log(Level::kInfo, Label(summary.run(), summary.step()), " is back from the archive");
  const absl::MutexLock lock(&mutex_);
  record->only_archived = record->damaged = false;
  record->file = ManifestName(summary);
  record->space = std::make_shared<Charge>(packs_.SpaceFor(summary.run()));
  record->space->Set(manifest.file_bytes());
  retrievals_.erase(summary.id());
  return absl::OkStatus();
}

void FileCatalog::TidyRetrievals() {
  archived_manifests_.Tidy();
  absl::ReleasableMutexLock copying(&mutex_);
  const auto retrievals = retrievals_;
  copying.Release();
  for (const auto& [id, retrieval] : retrievals) {
    const v1::Summary& summary = retrieval->manifest().root().summary();
    if (retrieval->IsWhole()) {
      FinishRetrieval(*retrieval).IgnoreError();
    } else if (retrieval->IsSpare() && retrieval.use_count() == 2) {
      EvictOne(summary).IgnoreError();
    }
    const absl::MutexLock lock(&mutex_);
    if (absl::IsNotFound(Lookup(summary).status())) retrievals_.erase(id);
  }
}

}  // namespace ckptd::server
