#include "server/store/packs/pack_store.h"

#include <algorithm>
#include <utility>

#include "common/backoff.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/status.h"
#include "server/store/disk/atomic_file.h"
#include "server/store/packs/pack_names.h"

namespace ckptd::server {
namespace {

uint64_t Occupied(uint64_t length, const Ranges& holes) {
  for (const Range& hole : holes) length -= std::min(length, hole.end - hole.begin);
  return length;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PackStore>> PackStore::Load(
    Disk& disk, const std::vector<std::string>& directories,
    const std::map<std::string, uint64_t>& quotas) {
  std::unique_ptr<PackStore> packs(new PackStore(disk, Quotas(quotas)));
  const absl::MutexLock lock(&packs->mutex_);
  ASSIGN_OR_RETURN(const std::vector<Id> found, packs->Scan(directories));
  packs->released_.insert(found.begin(), found.end());
  return packs;
}

void PackStore::Entry::MoveTo(VolumeRef to) {
  volume = std::move(to);
  pack.present = volume != nullptr;
}

PackStore::Entry& PackStore::EntryFor(const Id& id) {
  const auto [at, added] = packs_.try_emplace(id);
  if (added) at->second.pack.id = id;
  return at->second;
}

PackStore::Entry* PackStore::FindPresent(const Id& id) {
  const auto found = packs_.find(id);
  return found == packs_.end() || found->second.volume == nullptr ? nullptr : &found->second;
}

VolumeRef PackStore::VolumeOf(const Id& id) {
  const absl::MutexLock lock(&mutex_);
  const Entry* entry = FindPresent(id);
  return entry == nullptr ? nullptr : entry->volume;
}

absl::StatusOr<PackStore::NewPack> PackStore::Create(const Id& id, const VolumeRef& volume,
                                                     uint64_t needed, uint64_t wanted) {
  const absl::StatusOr<uint64_t> usable = volumes_.UsableBytes(*volume, needed);
  RETURN_IF_ERROR(volumes_.Explain(*volume, usable.status()));
  NewPack pack{.capacity = std::min(wanted, *usable)};
  const auto file = std::make_shared<std::shared_ptr<File>>();
  {
    const absl::MutexLock lock(&mutex_);
    if (FindPresent(id) != nullptr) return Error(Code::kInternal, "the pack ", id.Hex(), " exists");
    if (!volumes_.IsWritable(volume))
      return Error(Code::kResourceExhausted, volume->directory, " takes no more packs");
    Entry& entry = EntryFor(id);
    entry.MoveTo(volume);
    entry.writer = file;
    pack.hold = Hold(entry, {});
  }
  const auto make = [&] {
    ASSIGN_OR_RETURN(*file, disk_.Create(PathOn(*volume, id), Disk::Mode::kDirect));
    return (*file)->Allocate(pack.capacity);
  };
  RETURN_IF_ERROR(volumes_.Explain(*volume, make()));
  pack.file = {file, file->get()};
  return pack;
}

absl::StatusOr<PackHold> PackStore::Install(const Id& id, uint64_t length, uint64_t needed,
                                            const std::function<absl::Status(File& file)>& fill) {
  PackHold hold = Hold(id);
  VolumeRef volume = VolumeOf(id);
  if (volume == nullptr || !volumes_.IsWritable(volume)) volume = volumes_.Emptiest();
  RETURN_IF_ERROR(volumes_.UsableBytes(*volume, needed).status());
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> made,
                   AtomicFile::Create(disk_, PathOn(*volume, Id::Random(), kPartialSuffix),
                                      AtomicFile::Leftover::kRemove, Disk::Mode::kDirect));
  RETURN_IF_ERROR(made->file()->Truncate(length));
  RETURN_IF_ERROR(fill(*made->file()));
  RETURN_IF_ERROR(made->Sync());
  disk_.Evict(made->temporary(), 0, length);

  const auto file_lock = LockFile(id);
  if (!volumes_.Has(volume))
    return Error(Code::kUnavailable, volume->directory, " has left the store");
  RETURN_IF_ERROR(made->Publish(PathOn(*volume, id)));
  RETURN_IF_ERROR(disk_.Remove(PathOn(*volume, id, kSuspectSuffix)));
  absl::ReleasableMutexLock lock(&mutex_);
  Entry& entry = EntryFor(id);
  const VolumeRef old = entry.volume;
  entry.MoveTo(volume);
  entry.pack.suspect = false;
  entry.holes.clear();
  lock.Release();
  if (old != nullptr && old != volume && disk_.Remove(PathOn(*old, id)).ok())
    disk_.Remove(PathOn(*old, id, kSuspectSuffix)).IgnoreError();
  return hold;
}

PackHold PackStore::Hold(Entry& entry, Ranges unused) {
  const auto hold = entry.holds.insert(entry.holds.end(), std::move(unused));
  return {&entry.pack, [this, &entry, hold](const Pack* pack) {
            const absl::MutexLock lock(&mutex_);
            entry.holds.erase(hold);
            released_.insert(pack->id);
          }};
}

PackHold PackStore::Hold(const Id& id, Ranges unused) {
  const absl::MutexLock lock(&mutex_);
  return Hold(EntryFor(id), std::move(unused));
}

PackHolds PackStore::HoldStartingWith(const std::string& prefix) {
  Id first;
  std::ranges::copy(prefix, first.bytes.begin());
  PackHolds holds;
  const absl::MutexLock lock(&mutex_);
  for (auto at = packs_.lower_bound(first);
       at != packs_.end() && at->first.Bytes().starts_with(prefix); ++at) {
    if (at->second.volume != nullptr) holds.push_back(Hold(at->second, {}));
  }
  return holds;
}

absl::Status PackStore::TakeBack(const Id& id) {
  const absl::MutexLock lock(&mutex_);
  if (FindPresent(id) != nullptr || !aside_.contains(id)) return absl::OkStatus();
  const VolumeRef volume = aside_.at(id);
  RETURN_IF_ERROR(disk_.Rename(PathOn(*volume, id, kAsideSuffix), PathOn(*volume, id)));
  aside_.erase(id);
  Entry& entry = EntryFor(id);
  entry.MoveTo(volume);
  entry.pack.suspect = disk_.Open(PathOn(*volume, id, kSuspectSuffix), Disk::Mode::kBuffered).ok();
  Log(Level::kInfo, "took back ", PathOn(*volume, id), ", which a manifest names again");
  return absl::OkStatus();
}

absl::Status PackStore::SetAside(Entry& entry) {
  const Id& id = entry.pack.id;
  const std::string path = PathOn(*entry.volume, id);
  const std::string aside = PathOn(*entry.volume, id, kAsideSuffix);
  RETURN_IF_ERROR(disk_.Rename(path, aside));
  Log(Level::kWarning, "no manifest names ", path, "; it is set aside as ", aside);
  aside_[id] = entry.volume;
  entry.MoveTo(nullptr);
  return absl::OkStatus();
}

absl::Status PackStore::SetAsideUnheld() {
  const absl::MutexLock lock(&mutex_);
  for (auto& [id, entry] : packs_) {
    if (entry.volume == nullptr) continue;
    if (!entry.holds.empty()) {
      entry.holes = entry.UnusedByAll();
      entry.charge.Set(Occupied(entry.length, entry.holes));
      continue;
    }
    RETURN_IF_ERROR(SetAside(entry));
  }
  return absl::OkStatus();
}

std::vector<std::string> PackStore::PathsSetAside() {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::string> paths;
  paths.reserve(aside_.size());
  for (const auto& [id, volume] : aside_) paths.push_back(PathOn(*volume, id, kAsideSuffix));
  return paths;
}

bool PackStore::Has(const Id& id) { return VolumeOf(id) != nullptr; }

void PackStore::Account(const Id& id, uint64_t length, const std::string& run) {
  const absl::MutexLock lock(&mutex_);
  Entry* entry = FindPresent(id);
  if (entry == nullptr && packs_.contains(id) && !volumes_.CheckAllSound().ok())
    entry = &EntryFor(id);
  if (entry == nullptr || entry->length > 0) return;
  entry->length = length;
  entry->charge = SpaceFor(run);
  entry->charge.Set(Occupied(length, entry->holes));
}

uint64_t PackStore::AccountedBytes() {
  const absl::MutexLock lock(&mutex_);
  uint64_t bytes = 0;
  for (const auto& [id, entry] : packs_) bytes += entry.charge.bytes();
  return bytes;
}

uint64_t PackStore::AccountedBytes(const std::set<Id>& ids) {
  const absl::MutexLock lock(&mutex_);
  uint64_t bytes = 0;
  for (const Id& id : ids) {
    if (const auto found = packs_.find(id); found != packs_.end())
      bytes += found->second.charge.bytes();
  }
  return bytes;
}

absl::StatusOr<std::shared_ptr<File>> PackStore::OpenWhereItIs(const Id& id, Disk::Mode mode) {
  absl::Status unsound = volumes_.CheckAllSound();  // First too, since a disk may come back now.
  for (VolumeRef volume = VolumeOf(id); volume != nullptr;) {
    absl::StatusOr<std::shared_ptr<File>> file = disk_.Open(PathOn(*volume, id), mode);
    if (file.ok()) return file;
    if (const VolumeRef tried = std::exchange(volume, VolumeOf(id)); tried == volume)
      return volumes_.Explain(*volume, file.status());
  }
  unsound.Update(volumes_.CheckAllSound());
  RETURN_IF_ERROR(unsound);
  return Error(Code::kDataLoss, "no data directory has ", id.Hex(), kPackSuffix);
}

absl::StatusOr<std::shared_ptr<File>> PackStore::Open(const Id& id, Disk::Mode mode) {
  absl::StatusOr<std::shared_ptr<File>> file = OpenWhereItIs(id, mode);
  if (absl::IsInternal(file.status())) ++troubles_;
  return file;
}

absl::Status PackStore::Explain(const Id& id, const absl::Status& failure) {
  if (!absl::IsInternal(failure)) return failure;
  if (const VolumeRef volume = VolumeOf(id)) return volumes_.Explain(*volume, failure);
  const absl::Status unsound = volumes_.CheckAllSound();
  return unsound.ok() ? failure : unsound;
}

void PackStore::Evict(const Id& id, Range range) {
  if (const VolumeRef volume = VolumeOf(id))
    disk_.Evict(PathOn(*volume, id), range.begin, range.length());
}

std::string PackStore::NameOf(const Id& id) {
  const VolumeRef volume = VolumeOf(id);
  return volume == nullptr ? id.Hex() + kPackSuffix : PathOn(*volume, id);
}

absl::StatusOr<bool> PackStore::IsThere(const Id& id, uint64_t length) {
  const VolumeRef volume = VolumeOf(id);
  if (volume == nullptr || !volumes_.TroubleOf(volume->directory).empty()) return false;
  const absl::StatusOr<std::shared_ptr<File>> file = OpenWhereItIs(id, Disk::Mode::kDirect);
  const absl::StatusOr<uint64_t> size = file.ok() ? (*file)->Size() : file.status();
  if (absl::IsUnavailable(size.status())) return size.status();
  return size.ok() && *size >= length;
}

absl::Status PackStore::WriteSuspectMark(const Volume& volume, const Id& id) {
  const std::string path = PathOn(volume, id, kSuspectSuffix);
  if (disk_.Open(path, Disk::Mode::kBuffered).ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::shared_ptr<File> mark, disk_.Create(path, Disk::Mode::kBuffered));
  return mark->Sync();
}

void PackStore::Suspect(const Pack& pack) {
  if (pack.suspect || !Has(pack.id)) return;
  const auto file_lock = LockFile(pack.id);
  const VolumeRef volume = VolumeOf(pack.id);
  if (volume == nullptr || pack.suspect.exchange(true)) return;
  ++troubles_;
  absl::Status marked = WriteSuspectMark(*volume, pack.id);
  if (marked.ok()) marked = volumes_.Sync(*volume);
  Log(Level::kError, PathOn(*volume, pack.id),
      " failed a check, and no later save will refer to it",
      marked.ok() ? "" : " until ckptd restarts: ", marked.message());
}

std::shared_ptr<void> PackStore::LockFile(const Id& id) {
  const auto is_free = [&] {
    mutex_.AssertHeld();
    return !locked_files_.contains(id);
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_free));
  locked_files_.insert(id);
  return {nullptr, [this, id](void* /*nothing*/) {
            const absl::MutexLock unlocking(&mutex_);
            locked_files_.erase(id);
          }};
}

bool PackStore::Collect() {
  absl::ReleasableMutexLock lock(&mutex_);
  std::vector<Id> ids(released_.begin(), released_.end());
  ids.insert(ids.end(), locked_files_.begin(), locked_files_.end());
  lock.Release();
  return Collect(ids);
}

bool PackStore::Collect(const std::vector<Id>& ids) {
  bool all = true;
  for (const Id& id : ids) all = CollectOne(id) && all;
  return all;
}

absl::Status PackStore::WithRoom(const std::function<absl::Status()>& attempt) {
  constexpr int kTries = 10;
  int tried = 0;
  const auto collect_and_attempt = [&] {
    if (tried++ > 0) Collect();
    return attempt();
  };
  return Retry({absl::Milliseconds(10), absl::Milliseconds(64)}, collect_and_attempt,
               [&](const absl::Status& failure) {
                 return absl::IsResourceExhausted(failure) && tried <= kTries;
               });
}

absl::Status PackStore::WithDiskRoom(const std::function<absl::Status()>& attempt) {
  size_t round = 0;
  absl::Status outcome = WithRoom([&] {
    absl::Status status = attempt();
    for (bool first = true; absl::IsResourceExhausted(status); first = false) {
      absl::ReleasableMutexLock lock(&room_mutex_);
      // Another thread may have just made some.
      if (!room_maker_ || (!first && !room_maker_(round++))) break;
      lock.Release();
      Collect();
      status = attempt();
    }
    return status;
  });
  if (round == 0 || !absl::IsResourceExhausted(outcome)) return outcome;
  return Error(outcome.code(), outcome.message(),
               ". No archived checkpoint can make way, so first see in \"ckpt ls\" whether the "
               "archive is behind or down");
}

void PackStore::SetRoomMaker(RoomMaker maker) {
  const absl::MutexLock lock(&room_mutex_);
  room_maker_ = std::move(maker);
}

Ranges PackStore::Entry::UnusedByAll() const {
  Ranges unused = holds.front();
  for (const Ranges& by_one : holds) unused = InBoth(unused, by_one);
  return unused;
}

bool PackStore::CollectOne(const Id& id) {
  const auto file_lock = LockFile(id);
  VolumeRef volume;
  Ranges holes;
  decltype(packs_)::node_type unheld;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = packs_.find(id);
    if (released_.erase(id) == 0 || found == packs_.end()) return true;
    Entry& entry = found->second;
    volume = entry.volume;
    if (entry.holds.empty()) {
      if (volume == nullptr) NoteGarbageWhileLocked(id.Bytes());
      unheld = packs_.extract(found);
    } else if (volume != nullptr) {
      const Ranges before = std::exchange(entry.holes, entry.UnusedByAll());
      holes = Without(entry.holes, before);
      entry.charge.Set(Occupied(entry.length, entry.holes));
    }
  }
  if (volume == nullptr) return true;
  const std::string path = PathOn(*volume, id);
  // Space that is not freed here still goes with its pack.
  for (const Range& hole : holes)
    disk_.Punch(path, hole.begin, hole.end - hole.begin).IgnoreError();
  if (unheld.empty()) return true;
  if (disk_.Remove(path).ok() &&
      (!unheld.mapped().pack.suspect || disk_.Remove(PathOn(*volume, id, kSuspectSuffix)).ok())) {
    return true;
  }
  const absl::MutexLock lock(&mutex_);
  const auto back = packs_.insert(std::move(unheld));
  if (!back.inserted) {  // A hold was taken meanwhile.
    back.position->second.MoveTo(volume);
    back.position->second.pack.suspect = back.node.mapped().pack.suspect.load();
  }
  released_.insert(id);
  return false;
}

}  // namespace ckptd::server
