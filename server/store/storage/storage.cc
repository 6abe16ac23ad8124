#include "server/store/storage/storage.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// Between tries that would each copy much, and may fail as the last did.
constexpr absl::Duration kRetryPause = absl::Seconds(30);

std::string RealPath(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(RosterPath(path), ignored);
}

std::string AwayText(const Directory& directory, const absl::Status& why) {
  return absl::StrCat("the disk ", directory.path, " is away (", why.message(), ")");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Storage>> Storage::Open(Disk& disk,
                                                       const std::vector<std::string>& paths,
                                                       Options options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Directories> directories,
                   Directories::Open(disk, paths, std::move(options.discovery)));
  std::vector<Directory> all = directories->list();
  // Of two files of a pack, the first is kept.
  std::ranges::stable_partition(all, [](const Directory& one) { return !one.retiring; });
  std::vector<std::string> volumes;
  for (const Directory& one : all) {
    if (one.away.ok()) volumes.push_back(one.packs());
  }
  std::unique_ptr<Storage> storage(
      new Storage(disk, std::move(directories), std::move(options.clock)));
  ASSIGN_OR_RETURN(storage->packs_, PackStore::Load(disk, volumes, options.quotas));
  for (const Directory& one : all) {
    storage->packs_->volumes().SetRetiring(one.packs(), one.retiring);
    if (!one.away.ok()) storage->packs_->volumes().SetTrouble(one.packs(), AwayText(one, one.away));
  }
  return storage;
}

absl::StatusOr<Directory> Storage::Find(const std::string& path) const {
  std::vector<std::string> paths;
  for (const Directory& one : directories_->list()) {
    std::error_code ignored;
    if (path == one.path || RosterPath(path) == RosterPath(one.path) ||
        std::filesystem::equivalent(path, one.path, ignored)) {
      return one;
    }
    paths.push_back(one.path);
  }
  return Error(Code::kInvalidArgument, Quote(path),
               " is not one of the server's data directories, which are ",
               absl::StrJoin(paths, ", "));
}

bool Storage::IsSound(const Directory& directory) const {
  return directory.away.ok() && packs_->volumes().TroubleOf(directory.packs()).empty();
}

bool Storage::Stays(const Directory& directory) const {
  return !directory.retiring && IsSound(directory);
}

absl::Status Storage::SetAway(const Directory& directory, const absl::Status& why) {
  RETURN_IF_ERROR(directories_->SetAway(directory.index, why));
  packs_->volumes().SetTrouble(directory.packs(), AwayText(directory, why));
  return packs_->RemoveVolume(directory.packs());
}

void Storage::TakeBack(const Directory& directory) {
  if (!directories_->TakeBack(directory.index).ok()) return;
  if (const absl::Status scanned = packs_->AddVolume(directory.packs()); !scanned.ok())
    return directories_->SetAway(directory.index, scanned).IgnoreError();
  packs_->volumes().ClearTrouble(directory.packs());
  Log(Level::kInfo, "the disk ", directory.path, " is back");
  next_copy_ = absl::InfinitePast();
}

void Storage::NoticeChanges() {
  std::vector<std::pair<Directory, absl::Status>> gone;
  for (const Directory& one : directories_->list()) {
    if (!one.away.ok()) TakeBack(one);
  }
  bool any_there = false;
  for (const Directory& one : directories_->list()) {
    if (!one.away.ok()) continue;
    absl::Status there = directories_->Examine(one);
    any_there = any_there || there.ok();
    if (!there.ok()) gone.emplace_back(one, std::move(there));
  }
  // If all seem gone, it may be the server that is short of descriptors.
  for (const auto& [one, why] : any_there ? gone : decltype(gone)()) {
    if (SetAway(one, why).ok()) next_copy_ = absl::InfinitePast();
  }
}

// A disk that has none comes before a directory that has more room.
std::optional<Directory> Storage::NextForManifests() const {
  std::multiset<uint64_t> devices;
  std::vector<Directory> others;
  for (const Directory& one : directories_->list()) {
    if (!Stays(one)) continue;
    one.has_manifests ? static_cast<void>(devices.insert(disk_.Describe(one.path).device))
                      : others.push_back(one);
  }
  const auto is_apart = [&](const Directory& one) {
    return !devices.contains(disk_.Describe(one.path).device);
  };
  if (others.empty()) return std::nullopt;
  const Directory best = std::ranges::max(others, {}, [&](const Directory& one) {
    return std::pair(is_apart(one), disk_.FreeBytes(one.path).value_or(0));
  });
  const bool together = devices.size() >= 2 && *devices.begin() == *devices.rbegin();
  return devices.size() < 2 || (together && is_apart(best)) ? std::optional(best) : std::nullopt;
}

absl::Status Storage::PlaceManifests() {
  const std::optional<Directory> next = NextForManifests();
  if (next && clock_() >= next_copy_) {
    next_copy_ = clock_() + kRetryPause;
    cleared_.erase(next->index);
    const absl::Status copied = directories_->AddManifests(next->index);
    NoteTrouble(next->index, Annotate(copied, "cannot copy the manifests there"));
    RETURN_IF_ERROR(copied);
    Log(Level::kInfo, next->path, " has a copy of the manifests now");
  }
  if (NextForManifests()) return absl::OkStatus();

  std::vector<Directory> all = directories_->list();
  std::erase_if(all, [](const Directory& one) { return !one.away.ok(); });
  std::vector<Directory> kept;
  std::ranges::copy_if(all, std::back_inserter(kept),
                       [&](const Directory& one) { return one.has_manifests && Stays(one); });
  if (kept.empty()) return absl::OkStatus();
  const uint64_t device = disk_.Describe(kept[0].path).device;
  const auto second = std::ranges::find_if(
      kept, [&](const Directory& one) { return disk_.Describe(one.path).device != device; });
  if (second != kept.end()) std::swap(kept[1], *second);
  kept.resize(std::min<size_t>(kept.size(), 2), kept[0]);
  for (const Directory& one : all) {
    if (std::ranges::count(kept, one.index, &Directory::index) > 0) continue;
    RETURN_IF_ERROR(directories_->DropManifests(one.index));
    if (cleared_.insert(one.index).second) directories_->ClearManifests(one).IgnoreError();
  }
  return absl::OkStatus();
}

void Storage::Check() {
  const absl::MutexLock lock(&changing_);
  directories_->RecordPaths().IgnoreError();
  if (directories_->list().size() == 1) return;
  NoticeChanges();
  packs_->volumes().TryFailingAgain();
  PlaceManifests().IgnoreError();
}

void Storage::NoteTrouble(int index, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  if (why.ok()) return static_cast<void>(troubles_.erase(index));
  if (troubles_[index].why != why.message()) Log(Level::kError, why.message());
  troubles_[index] = {std::string(why.message()), clock_() + kRetryPause,
                      absl::IsInternal(why) || absl::IsDataLoss(why)};
}

bool Storage::CannotBeRead(int index) {
  const absl::MutexLock lock(&mutex_);
  return troubles_.contains(index) && troubles_.at(index).is_own;
}

bool Storage::IsDue(int index) {
  const absl::MutexLock lock(&mutex_);
  return !troubles_.contains(index) || clock_() >= troubles_.at(index).next_try;
}

absl::Status Storage::FinishRetiring(int index) {
  const std::vector<Directory> all = directories_->list();
  const auto one = std::ranges::find(all, index, &Directory::index);
  if (one == all.end() || !one->retiring || !one->away.ok()) return absl::CancelledError();
  if (one->has_manifests) return absl::CancelledError();  // Check sees to that.
  if (!packs_->RemoveVolume(one->packs(), PackStore::Only::kIfEmpty).ok())
    return absl::CancelledError();
  directories_->ClearManifests(*one).IgnoreError();
  if (absl::Status left = directories_->Leave(index); !left.ok()) {
    left.Update(packs_->AddVolume(one->packs()));
    return left;
  }
  packs_->volumes().SetRetiring(one->packs(), false);
  packs_->volumes().ClearTrouble(one->packs());
  Log(Level::kInfo, "the disk ", one->path, " is retired");
  return absl::OkStatus();
}

void Storage::MovePacks(const std::function<bool()>& go_on) {
  for (const Directory& one : directories_->list()) {
    if (!one.retiring || !one.away.ok() || !IsDue(one.index)) continue;
    const auto wanted = [&] { return go_on() && packs_->volumes().IsRetiring(one.packs()); };
    absl::Status status;
    for (const Id& id : packs_->PacksOn(one.packs())) {
      if (!wanted()) return;
      const absl::Status moved = packs_->MoveOff(one.packs(), id, wanted);
      if (!absl::IsCancelled(moved)) status.Update(moved);
    }
    const absl::MutexLock lock(&changing_);
    if (status.ok()) status = FinishRetiring(one.index);
    if (absl::IsCancelled(status)) status = absl::OkStatus();
    NoteTrouble(one.index, Annotate(status, "cannot retire " + one.path));
  }
}

absl::Status Storage::Add(const std::string& path) {
  const absl::MutexLock lock(&changing_);
  next_copy_ = absl::InfinitePast();
  if (const absl::StatusOr<Directory> known = Find(path); known.ok()) {
    if (!known->away.ok()) {
      return Error(Code::kAlreadyExists, AwayText(*known, known->away),
                   "; mount it, or if this is another disk, --forget the old one first");
    }
    if (known->retiring) RETURN_IF_ERROR(directories_->SetRetiring(known->index, false));
    packs_->volumes().SetRetiring(known->packs(), false);
    packs_->volumes().ClearTrouble(known->packs());
    NoteTrouble(known->index, absl::OkStatus());
    return absl::OkStatus();
  }
  if (!path.starts_with('/') || Printable(path) != path || path.find(',') != std::string::npos) {
    return Error(Code::kInvalidArgument, Quote(path),
                 " must be a full path on the server, in plain text and with no comma");
  }
  for (const Directory& one : directories_->list()) {
    if (RealPath(path).starts_with(RealPath(one.path) + "/"))
      return Error(Code::kInvalidArgument, path, " is inside the data directory ", one.path);
  }
  if (const absl::Status listed = disk_.List(RosterPath(path)).status(); !listed.ok())
    return Error(Code::kInvalidArgument, listed.message());
  const absl::StatusOr<Directory> added = directories_->Add(RosterPath(path));
  if (absl::IsUnavailable(added.status())) return absl::InternalError(added.status().message());
  RETURN_IF_ERROR(added.status());
  cleared_.erase(added->index);
  if (absl::Status scanned = packs_->AddVolume(added->packs()); !scanned.ok()) {
    SetAway(*added, scanned).IgnoreError();
    return scanned;
  }
  return absl::OkStatus();
}

absl::Status Storage::Retire(const std::string& path) {
  const absl::MutexLock lock(&changing_);
  ASSIGN_OR_RETURN(const Directory one, Find(path));
  if (!one.away.ok()) {
    return Error(Code::kAlreadyExists, AwayText(one, one.away),
                 "; mount it, or if it is lost, use --forget");
  }
  if (std::ranges::none_of(directories_->list(), [&](const Directory& other) {
        return other.index != one.index && Stays(other);
      })) {
    return Error(Code::kAlreadyExists, "no other disk could take what ", one.path,
                 " has; add one first");
  }
  if (!one.retiring) RETURN_IF_ERROR(directories_->SetRetiring(one.index, true));
  packs_->volumes().SetRetiring(one.packs(), true);
  NoteTrouble(one.index, absl::OkStatus());
  next_copy_ = absl::InfinitePast();
  return absl::OkStatus();
}

absl::Status Storage::Forget(const std::string& path) {
  const absl::MutexLock lock(&changing_);
  NoticeChanges();
  ASSIGN_OR_RETURN(const Directory one, Find(path));
  if (IsSound(one) && !(one.retiring && CannotBeRead(one.index))) {
    return Error(Code::kAlreadyExists, "the disk ", one.path,
                 " works, and what it has would be lost; use --retire");
  }
  if (one.away.ok()) RETURN_IF_ERROR(SetAway(one, absl::UnavailableError("it is being forgotten")));
  RETURN_IF_ERROR(directories_->Leave(one.index));
  packs_->volumes().SetRetiring(one.packs(), false);
  packs_->volumes().ClearTrouble(one.packs());
  NoteTrouble(one.index, absl::OkStatus());
  next_copy_ = absl::InfinitePast();
  return absl::OkStatus();
}

std::vector<v1::InspectReply::Disk> Storage::Describe() {
  using Told = v1::InspectReply::Disk;
  std::vector<Told> disks;
  for (const Directory& one : directories_->list()) {
    Told& told = disks.emplace_back();
    told.set_directory(one.path);
    told.set_manifests(one.has_manifests);
    told.set_retiring(one.retiring);
    if (!one.away.ok()) {
      told.set_health(Told::AWAY);
      told.set_trouble(AwayText(one, one.away));
      continue;
    }
    const Disk::Facts facts = disk_.Describe(one.path);
    told.set_file_system(facts.file_system);
    told.set_device(facts.device);
    told.set_size_bytes(facts.size_bytes);
    told.set_free_bytes(disk_.FreeBytes(one.path).value_or(0));
    told.set_packs(packs_->PacksOn(one.packs()).size());
    told.set_trouble(packs_->volumes().TroubleOf(one.packs()));
    if (!told.trouble().empty()) told.set_health(Told::FAILING);
    const absl::MutexLock lock(&mutex_);
    if (troubles_.contains(one.index)) told.set_stalled(troubles_.at(one.index).why);
  }
  return disks;
}

}  // namespace ckptd::server
