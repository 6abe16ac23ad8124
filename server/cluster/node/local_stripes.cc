#include "server/cluster/node/local_stripes.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/id.h"
#include "common/log.h"
#include "server/catalog/local/recovery.h"
#include "server/catalog/records.h"
#include "server/cluster/metadata/state.h"
#include "server/store/disk/atomic_file.h"

namespace ckptd::server {

absl::Status LocalStripes::SyncAll() {
  RETURN_IF_ERROR(packs_.volumes().SyncAll());
  return directory_.SyncDirectory(directory_.path());
}

absl::Status LocalStripes::Load() {
  for (PackHold& pack : packs_.HoldAll()) Keep(std::move(pack));
  packs_.GiveUnheldTo([this](PackHold pack) {
    absl::ReleasableMutexLock lock(&mutex_);
    const bool deleted = deleted_while_away_.contains(StripeOf(pack->id.Bytes()));
    lock.Release();
    if (!deleted) Keep(std::move(pack));
  });
  // What a killed ckptd renamed must be durable before it is called a copy.
  RETURN_IF_ERROR(SyncAll());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, directory_.List(directory_.path()));
  const absl::MutexLock lock(&mutex_);
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (kind == NameKind::kTemporary) RETURN_IF_ERROR(directory_.Remove(PathOf(name)));
    if (kind == NameKind::kManifest && id) stripes_[StripeOf(id->Bytes())].manifest = name;
    if (kind == NameKind::kPin && id) stripes_[StripeOf(id->Bytes())].pin = name;
  }
  return absl::OkStatus();
}

LocalStripes::StripeLock LocalStripes::TryLock(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  if (!locked_.insert(stripe).second) return nullptr;
  return {this, [stripe](LocalStripes* local_stripes) {
            const absl::MutexLock releasing(&local_stripes->mutex_);
            local_stripes->locked_.erase(stripe);
          }};
}

bool LocalStripes::Has(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  return stripes_.contains(stripe);
}

std::vector<std::string> LocalStripes::IdleStripes() {
  std::vector<std::string> idle;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [stripe, files] : stripes_) {
    if (!locked_.contains(stripe)) idle.push_back(stripe);
  }
  return idle;
}

std::vector<std::string> LocalStripes::StripesOfManifests() {
  std::vector<std::string> stripes;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [stripe, files] : stripes_) {
    if (!files.manifest.empty()) stripes.push_back(stripe);
  }
  return stripes;
}

LocalStripes::Files LocalStripes::Snapshot(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  return found == stripes_.end() ? Files() : found->second;
}

void LocalStripes::Keep(PackHold pack) {
  const absl::MutexLock lock(&mutex_);
  const std::string stripe = StripeOf(pack->id.Bytes());
  deleted_while_away_.erase(stripe);
  Files& files = stripes_[stripe];
  files.packs.push_back(std::move(pack));
}

void LocalStripes::Narrow(const std::string& stripe, std::vector<PackHold> holds) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  if (found == stripes_.end()) return;
  for (const PackHold& pack : found->second.packs) found->second.dropped.insert(pack->id);
  found->second.packs = std::move(holds);
}

absl::Status LocalStripes::KeepManifest(
    const v1::Summary& summary,
    const std::function<absl::Status(const std::shared_ptr<File>&)>& fill) {
  const absl::StatusOr<std::unique_ptr<AtomicFile>> made =
      AtomicFile::Create(directory_, PathOf(Id::Random().Hex() + kTemporarySuffix));
  if (!made.ok()) return MarkDiskFailed(made.status());
  AtomicFile& manifest = **made;
  RETURN_IF_ERROR(fill(manifest.file()));
  RETURN_IF_ERROR(MarkDiskFailed(manifest.Sync()));
  const std::string stripe = StripeOf(summary.id());
  {
    const absl::MutexLock lock(&mutex_);
    stripes_[stripe].manifest = ManifestName(summary);
  }
  absl::Status status = manifest.Publish(PathOf(ManifestName(summary)));
  const absl::MutexLock lock(&mutex_);
  stripes_[stripe].suspect = !status.ok();
  return status;
}

absl::Status LocalStripes::SetPinned(const v1::Summary& summary, bool pinned) {
  const std::string stripe = StripeOf(summary.id());
  if (IsPinned(stripe) == pinned) return absl::OkStatus();
  const std::string name = PinName(summary);
  RETURN_IF_ERROR(directory_.Remove(PathOf(name)));
  if (pinned) RETURN_IF_ERROR(directory_.Create(PathOf(name), Disk::Mode::kBuffered).status());
  RETURN_IF_ERROR(directory_.SyncDirectory(directory_.path()));
  const absl::MutexLock lock(&mutex_);
  stripes_[stripe].pin = pinned ? name : "";
  return absl::OkStatus();
}

absl::Status LocalStripes::Delete(const std::string& stripe) {
  if (!packs_.volumes().CheckAllSound().ok()) {
    const absl::MutexLock lock(&mutex_);
    deleted_while_away_.insert(stripe);
  }
  if (!Has(stripe)) return absl::OkStatus();
  Narrow(stripe, {});
  packs_.Collect();
  const Files files = Snapshot(stripe);
  if (std::ranges::any_of(files.dropped, [&](const Id& id) { return packs_.Has(id); })) {
    return absl::UnavailableError("a pack is still in use");
  }
  for (const std::string& name : {files.manifest, files.pin}) {
    if (!name.empty()) RETURN_IF_ERROR(directory_.Remove(PathOf(name)));
  }
  RETURN_IF_ERROR(SyncAll());
  const absl::MutexLock lock(&mutex_);
  stripes_.erase(stripe);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<File>> LocalStripes::OpenManifest(const std::string& stripe) {
  const std::string name = Snapshot(stripe).manifest;
  if (name.empty()) return absl::DataLossError("it has no copy of the manifest");
  absl::StatusOr<std::shared_ptr<File>> file = directory_.Open(PathOf(name), Disk::Mode::kBuffered);
  if (!file.ok() && !absl::IsUnavailable(file.status())) MarkSuspect(stripe);
  return file;
}

bool LocalStripes::MendManifest(const std::string& stripe) {
  const std::string name = Snapshot(stripe).manifest;
  if (name.empty() || directory_.OpenAll(name).size() < 2) return false;
  MendManifestIn(directory_, name);
  const absl::StatusOr<Manifest> manifest = OpenManifestIn(directory_, name);
  if (!manifest.ok() || !manifest->Check().ok()) return false;
  const absl::MutexLock lock(&mutex_);
  if (stripes_.contains(stripe)) stripes_[stripe].suspect = false;
  return true;
}

std::vector<std::shared_ptr<File>> LocalStripes::OpenOtherCopies(const std::string& stripe) {
  const std::string name = Snapshot(stripe).manifest;
  std::vector<std::shared_ptr<File>> files;
  if (!name.empty()) files = directory_.OpenAll(name);
  if (!files.empty()) files.erase(files.begin());
  return files;
}

bool LocalStripes::IsPinned(const std::string& stripe) { return !Snapshot(stripe).pin.empty(); }

void LocalStripes::MarkSuspect(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  const auto found = stripes_.find(stripe);
  if (found == stripes_.end() || std::exchange(found->second.suspect, true)) return;
  ++suspects_;
  Log(Level::kError, PathOf(found->second.manifest), " failed a check");
}

bool LocalStripes::IsSuspect(const std::string& stripe) { return Snapshot(stripe).suspect; }

absl::Status LocalStripes::MarkDiskFailed(const absl::Status& why) {
  if (why.ok() || absl::IsResourceExhausted(why) || absl::IsInvalidArgument(why) ||
      absl::IsUnavailable(why)) {
    return why;
  }
  Log(Level::kError, why.message());
  const absl::MutexLock lock(&mutex_);
  disk_failure_ = std::string(why.message());
  disk_failed_until_ = SteadyNow() + absl::Minutes(5);
  return absl::UnavailableError(why.message());
}

std::string LocalStripes::disk_failure() {
  const absl::MutexLock lock(&mutex_);
  return SteadyNow() < disk_failed_until_ ? disk_failure_ : "";
}

}  // namespace ckptd::server
