#include "server/store/packs/pack_store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/backoff.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr char kSuffix[] = ".pack";
constexpr char kSuspectSuffix[] = ".suspect";
constexpr char kPartialSuffix[] = ".partial";
constexpr char kAsideSuffix[] = ".aside";
constexpr uint64_t kReserveBytes = 16 * kMiB;

uint64_t Occupied(uint64_t length, const Ranges& holes) {
  for (const Range& hole : holes) length -= std::min(length, hole.end - hole.begin);
  return length;
}

std::string MarkerOf(absl::string_view path) {
  return absl::StrCat(absl::StripSuffix(path, kSuffix), kSuspectSuffix);
}

std::string AsidePath(absl::string_view directory, const Id& id) {
  return absl::StrCat(directory, "/", id.Hex(), kAsideSuffix);
}

}  // namespace

absl::StatusOr<std::unique_ptr<PackStore>> PackStore::Open(
    Disk& disk, std::vector<std::string> directories,
    const std::map<std::string, uint64_t>& quotas) {
  std::unique_ptr<PackStore> packs(new PackStore(disk, std::move(directories), Quotas(quotas)));
  const absl::MutexLock lock(&packs->mutex_);
  std::map<Id, std::string> markers;
  for (size_t index = 0; index < packs->directories_.size(); ++index) {
    const std::string& directory = packs->directories_[index];
    packs->spread_.insert(packs->spread_.end(), disk.FilesAtOnce(directory), index);
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(directory));
    for (const std::string& name : names) {
      const std::string path = absl::StrCat(directory, "/", name);
      const std::string stem = name.substr(0, name.find('.'));
      const std::optional<Id> id = Id::FromHex(stem);
      if (!id) continue;
      if (name == stem + kPartialSuffix) disk.Remove(path).IgnoreError();
      if (name == stem + kSuspectSuffix) markers[*id] = path;
      if (name == stem + kAsideSuffix) packs->aside_[*id] = directory;
      if (name == stem + kSuffix) packs->released_.insert(packs->Add(*id, directory).pack.id);
    }
  }
  for (const auto& [id, path] : markers) {
    if (packs->packs_.contains(id)) {
      packs->packs_[id].pack.suspect = true;
    } else if (!packs->aside_.contains(id)) {
      disk.Remove(path).IgnoreError();
    }
  }
  return packs;
}

PackStore::Entry& PackStore::Add(const Id& id, const std::string& directory) {
  Entry& entry = packs_[id];
  entry.pack.id = id;
  entry.pack.path = absl::StrCat(directory, "/", id.Hex(), kSuffix);
  return entry;
}

absl::StatusOr<uint64_t> PackStore::Usable(const std::string& parent, uint64_t needed) {
  ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(parent));
  const uint64_t usable = RoundDown(free - std::min(free, kReserveBytes), kDiskAlignment);
  if (usable < needed) {
    return Error(Code::kResourceExhausted, "no space left on the server's disk: ", parent, " has ",
                 FormatBytes(free), " free, and ", FormatBytes(kReserveBytes),
                 " is kept in reserve; remove checkpoints or lower keep_last");
  }
  return usable;
}

absl::StatusOr<PackStore::NewPack> PackStore::Create(const Id& id, size_t directory,
                                                     uint64_t needed, uint64_t wanted) {
  const std::string& parent = directories_[directory];
  ASSIGN_OR_RETURN(const uint64_t usable, Usable(parent, needed));
  NewPack pack{.capacity = std::min(wanted, usable)};
  {
    const absl::MutexLock lock(&mutex_);
    if (packs_.contains(id)) return Error(Code::kInternal, "the pack ", id.Hex(), " exists");
    pack.hold = Hold(Add(id, parent), {});
  }
  ASSIGN_OR_RETURN(pack.file, disk_.Create(pack.hold->path, Disk::Mode::kDirect));
  RETURN_IF_ERROR(pack.file->Allocate(pack.capacity));
  return pack;
}

absl::StatusOr<PackHold> PackStore::Install(const Id& id, uint64_t length, uint64_t needed,
                                            const std::function<absl::Status(File& file)>& fill) {
  const PackHold old = Hold(id);
  std::string parent = old->path.substr(0, old->path.rfind('/'));
  if (parent.empty()) {
    parent = std::ranges::max(directories_, {}, [&](const std::string& directory) {
      return disk_.FreeBytes(directory).value_or(0);
    });
  }
  RETURN_IF_ERROR(Usable(parent, needed).status());
  const std::string partial = absl::StrCat(parent, "/", id.Hex(), kPartialSuffix);
  const std::string path = absl::StrCat(parent, "/", id.Hex(), kSuffix);
  const absl::Cleanup remove = [&] { disk_.Remove(partial).IgnoreError(); };
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk_.Create(partial, Disk::Mode::kBuffered));
  RETURN_IF_ERROR(file->Truncate(length));
  RETURN_IF_ERROR(fill(*file));
  RETURN_IF_ERROR(file->Sync());
  disk_.Evict(partial, 0, length);

  const absl::MutexLock collecting(&collecting_);
  RETURN_IF_ERROR(disk_.Rename(partial, path));
  RETURN_IF_ERROR(disk_.SyncDirectory(parent));
  RETURN_IF_ERROR(disk_.Remove(MarkerOf(path)));
  const absl::MutexLock lock(&mutex_);
  Entry& entry = packs_.contains(id) ? packs_[id] : Add(id, parent);
  entry.pack.suspect = false;
  return Hold(entry, {});
}

absl::Status PackStore::SyncDirectory(size_t directory) {
  return disk_.SyncDirectory(directories_[directory]);
}

absl::Status PackStore::SyncDirectories() {
  for (const std::string& directory : directories_) RETURN_IF_ERROR(disk_.SyncDirectory(directory));
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> PackStore::LeastFreeBytes() {
  uint64_t least = UINT64_MAX;
  for (const std::string& directory : directories_) {
    ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(directory));
    least = std::min(least, free);
  }
  return least;
}

absl::StatusOr<uint64_t> PackStore::TotalFreeBytes() {
  uint64_t total = 0;
  for (const std::string& directory : directories_) {
    ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(directory));
    total += std::min(free, kMaxTensorBytes);
  }
  return total;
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
  const auto found = packs_.find(id);
  return found != packs_.end() ? Hold(found->second, std::move(unused)) : PackHold(new Pack{id});
}

std::vector<PackHold> PackStore::HoldStartingWith(const std::string& prefix) {
  Id first;
  std::ranges::copy(prefix, first.bytes.begin());
  std::vector<PackHold> holds;
  const absl::MutexLock lock(&mutex_);
  for (auto at = packs_.lower_bound(first);
       at != packs_.end() && at->first.Bytes().starts_with(prefix); ++at) {
    holds.push_back(Hold(at->second, {}));
  }
  return holds;
}

absl::Status PackStore::TakeBack(const Id& id) {
  const absl::MutexLock lock(&mutex_);
  if (packs_.contains(id) || !aside_.contains(id)) return absl::OkStatus();
  const std::string directory = std::move(aside_.extract(id).mapped());
  Pack& pack = Add(id, directory).pack;
  RETURN_IF_ERROR(disk_.Rename(AsidePath(directory, id), pack.path));
  pack.suspect = disk_.Open(MarkerOf(pack.path), Disk::Mode::kBuffered).ok();
  Log(Level::kInfo, "took back ", pack.path, ", which a manifest names again");
  return absl::OkStatus();
}

absl::Status PackStore::SetAsideUnheld() {
  const absl::MutexLock lock(&mutex_);
  for (auto at = packs_.begin(); at != packs_.end();) {
    auto& [id, entry] = *at;
    if (!entry.holds.empty()) {
      entry.holes = entry.UnusedByAll();
      entry.charge.Set(Occupied(entry.length, entry.holes));
      ++at;
      continue;
    }
    const std::string directory = entry.pack.path.substr(0, entry.pack.path.rfind('/'));
    RETURN_IF_ERROR(disk_.Rename(entry.pack.path, AsidePath(directory, id)));
    Log(Level::kWarning, "no manifest names ", entry.pack.path, "; it is set aside as ",
        AsidePath(directory, id));
    aside_[id] = directory;
    at = packs_.erase(at);
  }
  return absl::OkStatus();
}

std::vector<std::string> PackStore::PathsSetAside() {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::string> paths;
  paths.reserve(aside_.size());
  for (const auto& [id, directory] : aside_) paths.push_back(AsidePath(directory, id));
  return paths;
}

bool PackStore::Has(const Id& id) {
  const absl::MutexLock lock(&mutex_);
  return packs_.contains(id);
}

void PackStore::Account(const Id& id, uint64_t length, const std::string& run) {
  const absl::MutexLock lock(&mutex_);
  const auto found = packs_.find(id);
  if (found == packs_.end() || found->second.length > 0) return;
  Entry& entry = found->second;
  entry.length = length;
  entry.charge = SpaceFor(run);
  entry.charge.Set(Occupied(length, entry.holes));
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

absl::StatusOr<std::shared_ptr<File>> PackStore::OpenForReading(const Pack& pack, Disk::Mode mode) {
  if (pack.path.empty()) {
    return Error(Code::kDataLoss, "no data directory has ", pack.id.Hex(), kSuffix);
  }
  absl::StatusOr<std::shared_ptr<File>> file = disk_.Open(pack.path, mode);
  if (!file.ok() && !absl::IsUnavailable(file.status())) ++troubles_;
  return file;
}

absl::StatusOr<bool> PackStore::IsThere(const Pack& pack, uint64_t length) {
  if (pack.path.empty()) return false;
  const absl::StatusOr<std::shared_ptr<File>> file = disk_.Open(pack.path, Disk::Mode::kDirect);
  const absl::StatusOr<uint64_t> size = file.ok() ? (*file)->Size() : file.status();
  if (absl::IsUnavailable(size.status())) return size.status();
  return size.ok() && *size >= length;
}

void PackStore::Suspect(const Pack& pack) {
  if (pack.suspect.exchange(true) || pack.path.empty()) return;
  ++troubles_;
  const auto marker = disk_.Create(MarkerOf(pack.path), Disk::Mode::kBuffered);
  absl::Status marked = marker.ok() ? (*marker)->Sync() : marker.status();
  if (marked.ok()) marked = disk_.SyncDirectory(pack.path.substr(0, pack.path.rfind('/')));
  Log(Level::kError, pack.path, " failed a check, and no later save will refer to it",
      marked.ok() ? "" : " until ckptd restarts: ", marked.message());
}

bool PackStore::Collect() {
  const absl::MutexLock collecting(&collecting_);
  std::set<Id> released;
  {
    const absl::MutexLock lock(&mutex_);
    released.swap(released_);
  }
  bool all = true;
  for (const Id& id : released) all = Collect(id) && all;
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

Ranges PackStore::Entry::UnusedByAll() const {
  Ranges unused = holds.front();
  for (const Ranges& by_one : holds) unused = InBoth(unused, by_one);
  return unused;
}

bool PackStore::Collect(const Id& id) {
  std::string path;
  Ranges holes;
  decltype(packs_)::node_type unheld;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = packs_.find(id);
    if (found == packs_.end()) return true;
    Entry& entry = found->second;
    path = entry.pack.path;
    if (entry.holds.empty()) {
      unheld = packs_.extract(found);
    } else {
      const Ranges before = std::exchange(entry.holes, entry.UnusedByAll());
      holes = Without(entry.holes, before);
      entry.charge.Set(Occupied(entry.length, entry.holes));
    }
  }
  // Space that is not freed here still goes with its pack.
  for (const Range& hole : holes)
    disk_.Punch(path, hole.begin, hole.end - hole.begin).IgnoreError();
  if (unheld.empty()) return true;
  if (disk_.Remove(path).ok() &&
      (!unheld.mapped().pack.suspect || disk_.Remove(MarkerOf(path)).ok())) {
    return true;
  }
  const absl::MutexLock lock(&mutex_);
  packs_.insert(std::move(unheld));
  released_.insert(id);
  return false;
}

}  // namespace ckptd::server
