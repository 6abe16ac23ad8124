#include "server/cluster/node/local_stripes.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/clock.h"
#include "common/id.h"
#include "common/log.h"
#include "server/catalog/records.h"
#include "server/cluster/metadata/state.h"

namespace ckptd::server {

absl::Status Shelf::SyncAll() {
  RETURN_IF_ERROR(packs_.SyncDirectories());
  return disk_.SyncDirectory(directory_);
}

absl::Status Shelf::Load() {
  for (PackHold& pack : packs_.HoldAll()) Keep(std::move(pack));
  // What a killed ckptd renamed must be durable before it is called a copy.
  RETURN_IF_ERROR(SyncAll());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(directory_));
  const absl::MutexLock lock(&mutex_);
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (kind == NameKind::kTemporary) RETURN_IF_ERROR(disk_.Remove(PathOf(name)));
    if (kind == NameKind::kManifest && id) stripes_[StripeOf(id->Bytes())].manifest = name;
    if (kind == NameKind::kPin && id) stripes_[StripeOf(id->Bytes())].pin = name;
  }
  return absl::OkStatus();
}

Shelf::Mark Shelf::TryMark(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  if (!marked_.insert(stripe).second) return nullptr;
  return {this, [stripe](Shelf* shelf) {
            const absl::MutexLock releasing(&shelf->mutex_);
            shelf->marked_.erase(stripe);
          }};
}

bool Shelf::Has(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  return stripes_.contains(stripe);
}

std::vector<std::string> Shelf::IdleStripes() {
  std::vector<std::string> idle;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [stripe, files] : stripes_) {
    if (!marked_.contains(stripe)) idle.push_back(stripe);
  }
  return idle;
}

std::vector<std::string> Shelf::StripesOfManifests() {
  std::vector<std::string> stripes;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [stripe, files] : stripes_) {
    if (!files.manifest.empty()) stripes.push_back(stripe);
  }
  return stripes;
}

Shelf::Files Shelf::Snapshot(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  return found == stripes_.end() ? Files() : found->second;
}

void Shelf::Keep(PackHold pack) {
  const absl::MutexLock lock(&mutex_);
  Files& files = stripes_[StripeOf(pack->id.Bytes())];
  files.packs.push_back(std::move(pack));
}

void Shelf::Narrow(const std::string& stripe, std::vector<PackHold> holds) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  if (found == stripes_.end()) return;
  for (const PackHold& pack : found->second.packs) found->second.dropped.insert(pack->id);
  found->second.packs = std::move(holds);
}

absl::Status Shelf::KeepManifest(
    const v1::Summary& summary,
    const std::function<absl::Status(const std::shared_ptr<File>&)>& fill) {
  const std::string temporary = PathOf(Id::Random().Hex() + kTemporarySuffix);
  const absl::Cleanup remove = [&] { disk_.Remove(temporary).IgnoreError(); };
  const absl::StatusOr<std::shared_ptr<File>> file = disk_.Create(temporary, Disk::Mode::kBuffered);
  if (!file.ok()) return Ail(file.status());
  RETURN_IF_ERROR(fill(*file));
  RETURN_IF_ERROR(Ail((*file)->Sync()));
  const std::string stripe = StripeOf(summary.id());
  {
    const absl::MutexLock lock(&mutex_);
    stripes_[stripe].manifest = ManifestName(summary);
  }
  absl::Status status = disk_.Rename(temporary, PathOf(ManifestName(summary)));
  if (status.ok()) status = disk_.SyncDirectory(directory_);
  const absl::MutexLock lock(&mutex_);
  stripes_[stripe].doubted = !status.ok();
  return status;
}

absl::Status Shelf::SetPinned(const v1::Summary& summary, bool pinned) {
  const std::string stripe = StripeOf(summary.id());
  if (IsPinned(stripe) == pinned) return absl::OkStatus();
  const std::string name = PinName(summary);
  RETURN_IF_ERROR(disk_.Remove(PathOf(name)));
  if (pinned) RETURN_IF_ERROR(disk_.Create(PathOf(name), Disk::Mode::kBuffered).status());
  RETURN_IF_ERROR(disk_.SyncDirectory(directory_));
  const absl::MutexLock lock(&mutex_);
  stripes_[stripe].pin = pinned ? name : "";
  return absl::OkStatus();
}

absl::Status Shelf::Delete(const std::string& stripe) {
  if (!Has(stripe)) return absl::OkStatus();
  Narrow(stripe, {});
  packs_.Collect();
  const Files files = Snapshot(stripe);
  if (std::ranges::any_of(files.dropped, [&](const Id& id) { return packs_.Has(id); })) {
    return absl::UnavailableError("a pack is still in use");
  }
  for (const std::string& name : {files.manifest, files.pin}) {
    if (!name.empty()) RETURN_IF_ERROR(disk_.Remove(PathOf(name)));
  }
  RETURN_IF_ERROR(SyncAll());
  const absl::MutexLock lock(&mutex_);
  stripes_.erase(stripe);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<File>> Shelf::OpenManifest(const std::string& stripe) {
  const std::string name = Snapshot(stripe).manifest;
  if (name.empty()) return absl::DataLossError("it has no copy of the manifest");
  absl::StatusOr<std::shared_ptr<File>> file = disk_.Open(PathOf(name), Disk::Mode::kBuffered);
  if (!file.ok() && !absl::IsUnavailable(file.status())) Doubt(stripe);
  return file;
}

bool Shelf::IsPinned(const std::string& stripe) { return !Snapshot(stripe).pin.empty(); }

absl::StatusOr<std::shared_ptr<File>> Shelf::Scratch() {
  const std::string path = PathOf(Id::Random().Hex() + kTemporarySuffix);
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, disk_.Create(path, Disk::Mode::kBuffered));
  RETURN_IF_ERROR(disk_.Remove(path));
  return file;
}

void Shelf::Doubt(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  if (found == stripes_.end() || std::exchange(found->second.doubted, true)) return;
  ++doubts_;
  Log(Level::kError, PathOf(found->second.manifest), " failed a check");
}

bool Shelf::IsDoubted(const std::string& stripe) { return Snapshot(stripe).doubted; }

absl::Status Shelf::Ail(const absl::Status& why) {
  if (why.ok() || absl::IsResourceExhausted(why) || absl::IsInvalidArgument(why) ||
      absl::IsUnavailable(why)) {
    return why;
  }
  Log(Level::kError, why.message());
  const absl::MutexLock lock(&mutex_);
  ailment_ = std::string(why.message());
  ailing_until_ = SteadyNow() + absl::Minutes(5);
  return absl::UnavailableError(why.message());
}

std::string Shelf::ailment() {
  const absl::MutexLock lock(&mutex_);
  return SteadyNow() < ailing_until_ ? ailment_ : "";
}

}  // namespace ckptd::server
