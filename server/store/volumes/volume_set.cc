#include "server/store/volumes/volume_set.h"

#include <algorithm>
#include <filesystem>

#include "common/clock.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/text.h"
#include "server/store/disk/atomic_file.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kReserveBytes = 16 * kMiB;

}  // namespace

absl::StatusOr<VolumeRef> VolumeSet::Add(const std::string& directory) {
  const auto volume =
      std::make_shared<const Volume>(Volume{directory, disk_.FilesAtOnce(directory)});
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(volumes_, directory, &Volume::directory) > 0) {
    return Error(Code::kAlreadyExists, directory, " is a volume of the store already");
  }
  return volumes_.emplace_back(volume);
}

absl::StatusOr<VolumeRef> VolumeSet::Remove(const std::string& directory) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find(volumes_, directory, &Volume::directory);
  if (found == volumes_.end())
    return Error(Code::kNotFound, directory, " is not a volume of the store");
  if (volumes_.size() == 1)
    return Error(Code::kInvalidArgument, directory, " is the store's last volume");
  VolumeRef volume = *found;
  volumes_.erase(found);
  return volume;
}

std::vector<VolumeRef> VolumeSet::list() const {
  const absl::MutexLock lock(&mutex_);
  return volumes_;
}

std::vector<VolumeRef> VolumeSet::Sound() const {
  std::vector<VolumeRef> sound = list();
  std::erase_if(sound, [&](const VolumeRef& one) { return !TroubleOf(one->directory).empty(); });
  return sound;
}

std::vector<VolumeRef> VolumeSet::Writable() const {
  const std::vector<VolumeRef> sound = Sound();
  std::vector<VolumeRef> staying = sound;
  std::erase_if(staying, [&](const VolumeRef& one) { return IsRetiring(one->directory); });
  if (!staying.empty()) return staying;
  return sound.empty() ? list() : sound;
}

bool VolumeSet::IsWritable(const VolumeRef& volume) const {
  return std::ranges::count(Writable(), volume) > 0;
}

void VolumeSet::SetRetiring(const std::string& directory, bool retiring) {
  const absl::MutexLock lock(&mutex_);
  retiring_.erase(directory);
  if (retiring) retiring_.insert(directory);
}

bool VolumeSet::IsRetiring(const std::string& directory) const {
  const absl::MutexLock lock(&mutex_);
  return retiring_.contains(directory);
}

void VolumeSet::SetTrouble(const std::string& directory, const std::string& text) {
  Log(Level::kError, text, "; going on without it");
  const absl::MutexLock lock(&mutex_);
  troubles_.try_emplace(directory, Trouble{"", SteadyNow(), SteadyNow()}).first->second.text = text;
  ++trouble_changes_;
}

void VolumeSet::ClearTrouble(const std::string& directory) {
  const absl::MutexLock lock(&mutex_);
  trouble_changes_ += troubles_.erase(directory);
}

std::string VolumeSet::TroubleOf(const std::string& directory) const {
  const absl::MutexLock lock(&mutex_);
  return troubles_.contains(directory) ? troubles_.at(directory).text : "";
}

absl::Status VolumeSet::CheckAllSound() const {
  const absl::MutexLock lock(&mutex_);
  if (troubles_.empty()) return absl::OkStatus();
  std::string all;
  for (const auto& [directory, trouble] : troubles_) absl::StrAppend(&all, trouble.text, "; ");
  return Error(Code::kUnavailable, all,
               "bring it back, or if it is lost, say so with \"ckpt disks URL --forget\"");
}

absl::Duration VolumeSet::TroubledFor() const {
  const absl::MutexLock lock(&mutex_);
  absl::Duration longest;
  for (const auto& [directory, trouble] : troubles_)
    longest = std::max(longest, SteadyNow() - trouble.since);
  return longest;
}

absl::Status VolumeSet::TryWriting(const Volume& volume) const {
  ASSIGN_OR_RETURN(
      const std::unique_ptr<AtomicFile> file,
      AtomicFile::Create(disk_, volume.directory + "/" + Id::Random().Hex() + kPartialSuffix));
  RETURN_IF_ERROR(WriteString(*file->file(), 0, "ckptd"));
  return file->Sync();
}

absl::Status VolumeSet::Explain(const Volume& volume, const absl::Status& failure) {
  if (!absl::IsInternal(failure)) return failure;
  if (TroubleOf(volume.directory).empty()) {
    if (!absl::IsInternal(TryWriting(volume))) return failure;
    const auto works = [&](const VolumeRef& other) {
      return other.get() != &volume && !absl::IsInternal(TryWriting(*other));
    };
    if (std::ranges::none_of(Sound(), works) ||
        std::ranges::count(list(), &volume, &VolumeRef::get) == 0)
      return failure;
    SetTrouble(
        volume.directory,
        absl::StrCat("the disk ", std::filesystem::path(volume.directory).parent_path().string(),
                     " is failing (", failure.message(), ")"));
  }
  const absl::Status unsound = CheckAllSound();
  return unsound.ok() ? absl::UnavailableError(failure.message()) : unsound;
}

void VolumeSet::TryFailingAgain() {
  constexpr absl::Duration kPause = absl::Minutes(5);
  for (const VolumeRef& volume : list()) {
    absl::ReleasableMutexLock lock(&mutex_);
    const auto trouble = troubles_.find(volume->directory);
    if (trouble == troubles_.end() || SteadyNow() - trouble->second.tried < kPause) continue;
    trouble->second.tried = SteadyNow();
    lock.Release();
    if (!TryWriting(*volume).ok()) continue;
    ClearTrouble(volume->directory);
    Log(Level::kInfo, volume->directory, " can be written again");
  }
}

bool VolumeSet::Has(const VolumeRef& volume) const {
  return std::ranges::count(list(), volume) > 0;
}

bool VolumeSet::in_memory() const {
  return std::ranges::any_of(list(), [](const VolumeRef& one) { return one->files_at_once > 1; });
}

absl::StatusOr<uint64_t> VolumeSet::UsableBytes(const Volume& volume, uint64_t needed) const {
  ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(volume.directory));
  const uint64_t usable = RoundDown(free - std::min(free, kReserveBytes), kDiskAlignment);
  if (usable >= needed) return usable;
  return Error(Code::kResourceExhausted, "no space left on the server's disk: ", volume.directory,
               " has ", FormatBytes(free), " free, and ", FormatBytes(kReserveBytes),
               " is kept in reserve; remove checkpoints or lower keep_last");
}

// One that fails may be about to be set away.
absl::StatusOr<std::vector<uint64_t>> VolumeSet::FreeOfEach() const {
  std::vector<uint64_t> sizes;
  absl::Status failure;
  for (const VolumeRef& volume : Writable()) {
    const absl::StatusOr<uint64_t> free = disk_.FreeBytes(volume->directory);
    failure.Update(free.status());
    if (free.ok()) sizes.push_back(*free);
  }
  if (sizes.empty()) return failure;
  return sizes;
}

absl::StatusOr<uint64_t> VolumeSet::LeastFreeBytes() const {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> sizes, FreeOfEach());
  return std::ranges::min(sizes);
}

absl::StatusOr<uint64_t> VolumeSet::TotalFreeBytes() const {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> sizes, FreeOfEach());
  uint64_t total = 0;
  for (const uint64_t free : sizes) total += std::min(free, kMaxTensorBytes);
  return total;
}

uint64_t VolumeSet::TotalSizeBytes() const {
  uint64_t total = 0;
  for (const VolumeRef& volume : Writable()) total += disk_.Describe(volume->directory).size_bytes;
  return total;
}

VolumeRef VolumeSet::Emptiest() const {
  return std::ranges::max(Writable(), {}, [this](const VolumeRef& volume) {
    return disk_.FreeBytes(volume->directory).value_or(0);
  });
}

absl::Status VolumeSet::SyncAll() const {
  for (const VolumeRef& volume : Sound()) RETURN_IF_ERROR(Sync(*volume));
  return absl::OkStatus();
}

}  // namespace ckptd::server
