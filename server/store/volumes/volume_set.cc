#include "server/store/volumes/volume_set.h"

#include <algorithm>

#include "common/limits.h"
#include "common/text.h"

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

absl::StatusOr<uint64_t> VolumeSet::LeastFreeBytes() const {
  uint64_t least = UINT64_MAX;
  for (const VolumeRef& volume : list()) {
    ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(volume->directory));
    least = std::min(least, free);
  }
  return least;
}

absl::StatusOr<uint64_t> VolumeSet::TotalFreeBytes() const {
  uint64_t total = 0;
  for (const VolumeRef& volume : list()) {
    ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(volume->directory));
    total += std::min(free, kMaxTensorBytes);
  }
  return total;
}

VolumeRef VolumeSet::Emptiest() const {
  return std::ranges::max(list(), {}, [this](const VolumeRef& volume) {
    return disk_.FreeBytes(volume->directory).value_or(0);
  });
}

absl::Status VolumeSet::SyncAll() const {
  for (const VolumeRef& volume : list()) RETURN_IF_ERROR(Sync(*volume));
  return absl::OkStatus();
}

}  // namespace ckptd::server
