#include "server/store/packs.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr char kSuffix[] = ".pack";
constexpr uint64_t kReserveBytes = 16 * kMiB;

PackHold HoldOn(const Id& id, std::string path) {
  return std::make_shared<Pack>(Pack{id, std::move(path)});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Packs>> Packs::Open(Disk& disk,
                                                   std::vector<std::string> directories) {
  std::unique_ptr<Packs> packs(new Packs(disk, std::move(directories)));
  const absl::MutexLock lock(&packs->mutex_);
  for (const std::string& directory : packs->directories_) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(directory));
    for (const std::string& name : names) {
      absl::string_view stem = name;
      if (!absl::ConsumeSuffix(&stem, kSuffix)) continue;
      if (const std::optional<Id> id = Id::FromHex(stem)) {
        packs->packs_[*id] = HoldOn(*id, absl::StrCat(directory, "/", name));
      }
    }
  }
  return packs;
}

absl::StatusOr<Packs::NewPack> Packs::Create(size_t directory, uint64_t needed, uint64_t wanted) {
  const std::string& parent = directories_[directory];
  ASSIGN_OR_RETURN(const uint64_t free, disk_.FreeBytes(parent));
  const uint64_t usable = RoundDown(free - std::min(free, kReserveBytes), kDiskAlignment);
  if (usable < needed) {
    return Error(Code::kResourceExhausted, "no space left on the server's disk: ", parent, " has ",
                 FormatBytes(free), " free, and ", FormatBytes(kReserveBytes),
                 " is kept in reserve; remove checkpoints or lower keep_last");
  }
  const Id id = Id::Random();
  NewPack pack{.hold = HoldOn(id, absl::StrCat(parent, "/", id.Hex(), kSuffix)),
               .capacity = std::min(wanted, usable)};
  {
    const absl::MutexLock lock(&mutex_);
    packs_[id] = pack.hold;
  }
  ASSIGN_OR_RETURN(pack.file, disk_.Create(pack.hold->path, Disk::Mode::kDirect));
  RETURN_IF_ERROR(pack.file->Allocate(pack.capacity));
  return pack;
}

absl::Status Packs::SyncDirectory(size_t directory) {
  return disk_.SyncDirectory(directories_[directory]);
}

PackHold Packs::Hold(const Id& id) {
  const absl::MutexLock lock(&mutex_);
  const auto found = packs_.find(id);
  return found != packs_.end() ? found->second : HoldOn(id, "");
}

std::vector<PackHold> Packs::HoldAll() {
  const absl::MutexLock lock(&mutex_);
  std::vector<PackHold> holds;
  holds.reserve(packs_.size());
  for (const auto& [id, hold] : packs_) holds.push_back(hold);
  return holds;
}

absl::StatusOr<std::shared_ptr<File>> Packs::OpenForReading(const Pack& pack) {
  if (pack.path.empty()) {
    return Error(Code::kDataLoss, "no data directory has ", pack.id.Hex(), kSuffix);
  }
  return disk_.Open(pack.path, Disk::Mode::kDirect);
}

void Packs::Collect() {
  const absl::MutexLock collecting(&collecting_);
  std::vector<PackHold> unheld;
  {
    // A hold comes from this map or from another hold, so a count of one cannot rise meanwhile.
    const absl::MutexLock lock(&mutex_);
    for (auto at = packs_.begin(); at != packs_.end();) {
      if (at->second.use_count() > 1) {
        ++at;
        continue;
      }
      unheld.push_back(std::move(at->second));
      at = packs_.erase(at);
    }
  }
  for (PackHold& pack : unheld) {
    if (disk_.Remove(pack->path).ok()) continue;
    const absl::MutexLock lock(&mutex_);
    const Id id = pack->id;
    packs_[id] = std::move(pack);
  }
}

}  // namespace ckptd::server
