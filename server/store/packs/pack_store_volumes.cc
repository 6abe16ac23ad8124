// What the pack store does when volumes come and go. pack_store.cc has the rest.
#include <algorithm>
#include <optional>
#include <utility>

#include "common/log.h"
#include "common/status.h"
#include "server/store/packs/pack_copy.h"
#include "server/store/packs/pack_names.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

absl::StatusOr<std::vector<Id>> PackStore::Scan(const std::vector<std::string>& directories) {
  std::vector<Id> found;
  std::map<Id, std::string> markers;
  std::multimap<Id, VolumeRef> seconds;
  for (const std::string& directory : directories) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(directory));
    ASSIGN_OR_RETURN(const VolumeRef volume, volumes_.Add(directory));
    for (const std::string& name : names) {
      const std::string path = absl::StrCat(directory, "/", name);
      const std::string stem = name.substr(0, name.find('.'));
      const std::optional<Id> id = Id::FromHex(stem);
      if (!id) continue;
      if (name == stem + kPartialSuffix) disk_.Remove(path).IgnoreError();
      if (name == stem + kSuspectSuffix) markers[*id] = path;
      if (name == stem + kAsideSuffix) aside_[*id] = volume;
      if (name != stem + kPackSuffix) continue;
      if (FindPresent(*id) != nullptr) {
        seconds.emplace(*id, volume);
      } else {
        EntryFor(found.emplace_back(*id)).MoveTo(volume);
      }
    }
  }
  for (const auto& [id, volume] : seconds) {
    if (markers.contains(id) && markers[id] == PathOn(*volume, id, kSuspectSuffix))
      markers.erase(id);
  }
  for (const auto& [id, path] : markers) {
    if (Entry* entry = FindPresent(id)) {
      entry->pack.suspect = true;
    } else if (!aside_.contains(id)) {
      disk_.Remove(path).IgnoreError();
    }
  }
  for (const auto& [id, volume] : seconds) DropSecondFile(EntryFor(id), *volume).IgnoreError();
  return found;
}

// A move was cut short, or the pack was fetched again while its disk was away.
absl::Status PackStore::DropSecondFile(const Entry& entry, const Volume& volume) {
  const Id& id = entry.pack.id;
  const auto size_on = [&](const Volume& one) -> absl::StatusOr<uint64_t> {
    ASSIGN_OR_RETURN(const auto file, disk_.Open(PathOn(one, id), Disk::Mode::kBuffered));
    return file->Size();
  };
  ASSIGN_OR_RETURN(const uint64_t kept, size_on(*entry.volume));
  ASSIGN_OR_RETURN(const uint64_t other, size_on(volume));
  if (entry.pack.suspect || kept < other) return absl::OkStatus();
  RETURN_IF_ERROR(volumes_.Sync(*entry.volume));
  RETURN_IF_ERROR(disk_.Remove(PathOn(volume, id)));
  return disk_.Remove(PathOn(volume, id, kSuspectSuffix));
}

absl::Status PackStore::AddVolume(const std::string& directory) {
  PackHolds unheld;
  absl::ReleasableMutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const std::vector<Id> found, Scan({directory}));
  for (const Id& id : found) {
    Entry& entry = EntryFor(id);
    if (keep_) unheld.push_back(Hold(entry, {}));
    if (!entry.holds.empty()) continue;
    if (std::ranges::any_of(garbage_,
                            [&](const auto& one) { return id.Bytes().starts_with(one); })) {
      released_.insert(id);
      continue;
    }
    if (const absl::Status aside = SetAside(entry); !aside.ok())
      Log(Level::kWarning, aside.message());
    entry.MoveTo(nullptr);  // Even if that has failed, so that nothing deletes it.
  }
  lock.Release();
  for (PackHold& hold : unheld) keep_(std::move(hold));
  ++troubles_;
  return absl::OkStatus();
}

void PackStore::NoteGarbage(const std::string& prefix) {
  const absl::MutexLock lock(&mutex_);
  NoteGarbageWhileLocked(prefix);
}

void PackStore::NoteGarbageWhileLocked(const std::string& prefix) {
  if (volumes_.CheckAllSound().ok()) return garbage_.clear();
  garbage_.insert(prefix);
}

absl::Status PackStore::RemoveVolume(const std::string& directory, Only only) {
  const absl::MutexLock lock(&mutex_);
  mutex_.Await(absl::Condition(+[](std::set<Id>* ids) { return ids->empty(); }, &locked_files_));
  // Garbage does not count, since a disk that has become read-only keeps it.
  const auto is_needed = [&](const Id& id) {
    mutex_.AssertHeld();
    return aside_.contains(id) || !packs_.at(id).holds.empty();
  };
  if (only == Only::kIfEmpty && std::ranges::any_of(FilesOn(directory), is_needed))
    return Error(Code::kUnavailable, directory, " still has packs");
  ASSIGN_OR_RETURN(const VolumeRef volume, volumes_.Remove(directory));
  for (auto& [id, entry] : packs_) {
    if (entry.volume == volume) entry.MoveTo(nullptr);
  }
  std::erase_if(aside_, [&](const auto& at) { return at.second == volume; });
  ++troubles_;
  return absl::OkStatus();
}

std::vector<Id> PackStore::FilesOn(const std::string& directory) {
  std::vector<Id> ids;
  for (const auto& [id, entry] : packs_) {
    if (entry.volume != nullptr && entry.volume->directory == directory) ids.push_back(id);
  }
  for (const auto& [id, volume] : aside_) {
    if (volume->directory == directory) ids.push_back(id);
  }
  return ids;
}

std::vector<Id> PackStore::PacksOn(const std::string& directory) {
  const absl::MutexLock lock(&mutex_);
  return FilesOn(directory);
}

absl::Status PackStore::MoveOff(const std::string& directory, const Id& id,
                                const std::function<bool()>& go_on) {
  absl::ReleasableMutexLock finding(&mutex_);
  Entry* const entry = FindPresent(id);
  const bool aside = entry == nullptr || entry->volume->directory != directory;
  if (aside && (!aside_.contains(id) || aside_.at(id)->directory != directory))
    return absl::OkStatus();
  if (!aside && (entry->holds.empty() || !entry->writer.expired()))
    return absl::CancelledError("it is being written or deleted");
  const VolumeRef from = aside ? aside_.at(id) : entry->volume;
  // So that no hole is punched that the copy would lack.
  const PackHold hold = aside ? nullptr : Hold(*entry, entry->holes);
  finding.Release();

  const char* const suffix = aside ? kAsideSuffix : kPackSuffix;
  const std::string old_path = PathOn(*from, id, suffix);
  const VolumeRef to = volumes_.Emptiest();
  if (to == from) return Error(Code::kUnavailable, "no other disk takes packs");
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk_.Open(old_path, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  RETURN_IF_ERROR(volumes_.UsableBytes(*to, size).status());
  const auto copy = CopyPack(disk_, old_path, PathOn(*to, Id::Random(), kPartialSuffix), go_on);
  RETURN_IF_ERROR(volumes_.Explain(*to, copy.status()));

  const auto file_lock = LockFile(id);
  if (!volumes_.Has(to) || !volumes_.Has(from) || (!aside && VolumeOf(id) != from))
    return absl::CancelledError("a volume has left, or the pack was replaced");
  const bool suspect = !aside && hold->suspect;
  if (suspect) RETURN_IF_ERROR(WriteSuspectMark(*to, id));
  if (const absl::Status named = (*copy)->Publish(PathOn(*to, id, suffix)); !named.ok()) {
    disk_.Remove(PathOn(*to, id, suffix)).IgnoreError();
    return named;
  }
  {
    const absl::MutexLock lock(&mutex_);
    aside ? static_cast<void>(aside_[id] = to) : entry->MoveTo(to);
  }
  // A failing disk may be read-only, and is to be emptied all the same.
  for (const std::string& path : {old_path, PathOn(*from, id, kSuspectSuffix)}) {
    if (const absl::Status gone = disk_.Remove(path); !gone.ok())
      Log(Level::kWarning, gone.message());
  }
  // Or a crash could bring it back after the new one has been deleted.
  volumes_.Sync(*from).IgnoreError();
  return absl::OkStatus();
}

}  // namespace ckptd::server
