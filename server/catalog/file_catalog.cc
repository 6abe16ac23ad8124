#include "server/catalog/file_catalog.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "server/catalog/file_intent.h"
#include "server/catalog/recovery.h"

namespace ckptd::server {

absl::StatusOr<std::unique_ptr<FileCatalog>> FileCatalog::Open(Disk& disk,
                                                               const Directories& directories,
                                                               Packs& packs, Options options) {
  std::unique_ptr<FileCatalog> catalog(
      new FileCatalog(disk, directories, packs, std::move(options)));
  RETURN_IF_ERROR(catalog->Recover());
  catalog->Tidy();
  return catalog;
}

absl::Status FileCatalog::Recover() {
  // What a killed ckptd renamed or unlinked must be durable before anything is built on it.
  RETURN_IF_ERROR(disk_.SyncDirectory(directory_));
  ASSIGN_OR_RETURN(Recovered recovered, ReadRecords(disk_, directory_, packs_));
  const absl::MutexLock lock(&mutex_);
  runs_ = std::move(recovered.runs);
  const bool damaged = AnyDamaged();
  for (auto& [key, steps] : runs_) {
    owed_.insert(key);
    for (auto& [step, record] : steps) {
      record.retain_until = options_.clock() + options_.grace;
      if (!record.damage.empty()) {
        Log(Level::kError, "damaged manifest ", record.damage,
            "; retention is paused until it is removed");
      }
      if (!damaged) RETURN_IF_ERROR(DropReplaced(key, record));
    }
  }
  if (damaged) return absl::OkStatus();
  for (const std::string& name : recovered.leftovers) RETURN_IF_ERROR(disk_.Remove(PathOf(name)));
  return absl::OkStatus();
}

const Steps& FileCatalog::StepsOf(const std::string& run) const {
  static const auto* const none = new Steps();
  const auto found = runs_.find(RunKey(run));
  return found == runs_.end() ? *none : found->second;
}

absl::StatusOr<Target> FileCatalog::Prepare(const v1::BeginSaveRequest& request) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  return TargetIn(StepsOf(request.run()), request);
}

std::shared_ptr<Intent> FileCatalog::Begin(const v1::BeginSaveRequest& request,
                                           const Target& target, const Id& /*id*/, Charge memory) {
  return std::make_shared<FileIntent>(*this, packs_, request, target.replaces, std::move(memory));
}

absl::Status FileCatalog::Recall(const std::string& run, const std::string& id) {
  v1::FindRequest request = RequestFor(run, std::nullopt);
  request.set_id(id);
  return Find(request).status();
}

absl::Status FileCatalog::Commit(ManifestContent manifest, PackHolds packs, Charge space,
                                 const std::string& replaces) {
  v1::Root& root = manifest.root;
  {
    const absl::MutexLock lock(&mutex_);
    const absl::StatusOr<Record*> old =
        Lookup(RequestFor(root.summary().run(), root.summary().step()));
    root.set_generation(old.ok() ? (*old)->generation + 1 : 0);
  }
  Record record{.summary = root.summary(),
                .generation = root.generation(),
                .keep_last = root.keep_last(),
                .file = ManifestName(root.summary()),
                .packs = std::make_shared<PackHolds>(std::move(packs)),
                .space = std::make_shared<Charge>(std::move(space))};
  AccountFor(root, packs_);
  record.space->Set(0);
  const std::string temporary = PathOf(TemporaryName(record.summary));
  absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<File> file,
                     disk_.Create(temporary, Disk::Mode::kBuffered));
    RETURN_IF_ERROR(WriteManifest(*file, std::move(manifest)));
    ASSIGN_OR_RETURN(const uint64_t size, file->Size());
    RETURN_IF_ERROR(record.space->Add(size));
    RETURN_IF_ERROR(file->Sync());
    return Publish(std::move(record), replaces);
  }();
  if (!status.ok() && !absl::IsUnknown(status)) disk_.Remove(temporary).IgnoreError();
  return status;
}

absl::Status FileCatalog::Publish(Record record, const std::string& replaces) {
  const std::string run = record.summary.run();
  const std::string key = RunKey(run);
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  RETURN_IF_ERROR(CheckTarget(StepsOf(run), run, {record.summary.step(), replaces}));

  absl::Status status = disk_.Rename(PathOf(TemporaryName(record.summary)), PathOf(record.file));
  if (absl::IsResourceExhausted(status)) return status;
  if (status.ok()) status = disk_.SyncDirectory(directory_);
  if (!status.ok()) {
    Freeze(key, status);
    return Error(Code::kUnknown, "the outcome is unknown until ckptd restarts: ", status.message());
  }

  // `record` becomes the replaced one, if there is one, and holds its packs until it is gone.
  Record& current = runs_[key][record.summary.step()];
  std::swap(current, record);
  if (!record.file.empty()) {
    current.replaced_files = std::move(record.replaced_files);
    current.replaced_files.push_back(record.file);
    status = DropReplaced(key, current);
  }
  if (!status.ok() && !record.damage.empty()) {
    // A restart would prefer the damaged manifest, whose generation it cannot read.
    return Error(Code::kUnknown, "cannot remove the damaged manifest: ", status.message());
  }
  Retain(key);
  return absl::OkStatus();
}

void FileCatalog::Freeze(const std::string& key, const absl::Status& cause) {
  frozen_ =
      Error(Code::kUnavailable, "the store is read-only until ckptd restarts: ", cause.message());
  uncertain_ = key;
  frozen_packs_ = packs_.HoldAll();
  Log(Level::kError, frozen_.message());
}

// An unlink may fail and happen all the same. Retention must not count that checkpoint as kept.
absl::Status FileCatalog::Unlink(const std::string& name) {
  absl::Status removed = disk_.Remove(PathOf(name));
  if (removed.ok()) return removed;
  const absl::StatusOr<std::vector<std::string>> left = disk_.List(directory_);
  return left.ok() && std::ranges::count(*left, name) == 0 ? absl::OkStatus() : removed;
}

absl::Status FileCatalog::Sync(const std::string& key) {
  if (const absl::Status synced = disk_.SyncDirectory(directory_); !synced.ok()) {
    Freeze(key, synced);
  }
  return frozen_;
}

absl::Status FileCatalog::DropReplaced(const std::string& key, Record& record) {
  if (record.replaced_files.empty()) return absl::OkStatus();
  for (const std::string& name : record.replaced_files) RETURN_IF_ERROR(Unlink(name));
  RETURN_IF_ERROR(Sync(key));
  record.replaced_files.clear();
  return absl::OkStatus();
}

absl::Status FileCatalog::Drop(const std::string& key, const std::vector<int64_t>& steps) {
  RETURN_IF_ERROR(frozen_);
  Steps& records = runs_[key];
  Steps dropped;  // Holds their packs until the sync.
  absl::Status status;
  for (const int64_t step : steps) {
    status = DropReplaced(key, records[step]);  // Or the older manifest would come back.
    if (status.ok()) status = Unlink(records[step].file);
    if (!status.ok()) break;
    dropped.insert(records.extract(step));
  }
  if (records.empty()) runs_.erase(key);
  if (!dropped.empty() && frozen_.ok()) status.Update(Sync(key));
  return status;
}

bool FileCatalog::IsSound() {
  const absl::MutexLock lock(&mutex_);
  return !AnyDamaged();
}

bool FileCatalog::AnyDamaged() const {
  return std::ranges::any_of(runs_, [](const auto& run) {
    return std::ranges::any_of(run.second,
                               [](const auto& at) { return !at.second.damage.empty(); });
  });
}

void FileCatalog::Retain(const std::string& key) {
  owed_.erase(key);
  const auto found = runs_.find(key);
  if (found == runs_.end() || !frozen_.ok()) return;
  const std::vector<int64_t> surplus = Expired(found->second);
  if (surplus.empty()) return;
  const bool paused = AnyDamaged();
  std::vector<int64_t> expired;
  for (const int64_t step : surplus) {
    const Record& record = found->second.at(step);
    if (paused || record.packs.use_count() > 1 || options_.clock() < record.retain_until) {
      owed_.insert(key);
    } else {
      expired.push_back(step);
    }
  }
  // The run's next commit tries again.
  if (const absl::Status dropped = Drop(key, expired); !dropped.ok()) {
    Log(Level::kWarning, "retention failed: ", dropped.message());
  }
}

void FileCatalog::Tidy() {
  {
    const absl::MutexLock lock(&mutex_);
    for (const std::string& key : std::exchange(owed_, {})) Retain(key);
  }
  packs_.Collect();
}

absl::StatusOr<Record*> FileCatalog::Lookup(const v1::Summary& which) {
  ASSIGN_OR_RETURN(Record* const record, Lookup(RequestFor(which.run(), which.step())));
  if (record->summary.id() == which.id()) return record;
  return Error(Code::kNotFound, Label(which.run(), which.step()), " was overwritten");
}

absl::StatusOr<Record*> FileCatalog::Lookup(const v1::FindRequest& request) {
  const std::string key = RunKey(request.run());
  const absl::StatusOr<int64_t> step = FindIn(StepsOf(request.run()), request);
  const bool latest = !request.has_step() && !request.has_id();
  if (key == uncertain_ && (latest || !step.ok())) return frozen_;
  RETURN_IF_ERROR(step.status());
  return &runs_[key][*step];
}

absl::StatusOr<Manifest> FileCatalog::OpenManifest(const Record& record,
                                                   const std::string& run) const {
  const std::string damaged = Label(run, record.summary.step()) + " is damaged: ";
  if (!record.damage.empty()) return Error(Code::kDataLoss, damaged, record.damage);
  const std::string path = PathOf(record.file);
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, disk_.Open(path, Disk::Mode::kBuffered));
  absl::StatusOr<Manifest> manifest = Manifest::Open(std::move(file));
  return manifest.ok() ? manifest : Annotate(manifest.status(), damaged + path);
}

absl::StatusOr<Catalog::Found> FileCatalog::Find(const v1::FindRequest& request) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Record* const record, Lookup(request));
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(*record, request.run()));
  std::shared_ptr<Reader::Parts> parts = record->parts.lock();
  if (parts == nullptr) record->parts = parts = std::make_shared<Reader::Parts>();
  return Found{Describe(*record, request.run()),
               std::make_shared<Reader>(std::move(manifest), packs_, cache_, record->packs, parts)};
}

absl::StatusOr<std::shared_ptr<Reader>> FileCatalog::Peek(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const Record* record, Lookup(which));
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(*record, which.run()));
  return std::make_shared<Reader>(std::move(manifest), packs_, cache_,
                                  std::make_shared<PackHolds>(*record->packs),
                                  std::make_shared<Reader::Parts>());
}

bool FileCatalog::Has(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  return Lookup(which).ok();
}

void FileCatalog::Suspect(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  if (const absl::StatusOr<Record*> record = Lookup(which); record.ok()) (*record)->suspect = true;
}

std::unique_ptr<Base> FileCatalog::BaseFor(const std::string& run) {
  absl::ReleasableMutexLock lock(&mutex_);
  const absl::StatusOr<Record*> latest = Lookup(RequestFor(run, std::nullopt));
  absl::StatusOr<Manifest> manifest = latest.ok() ? OpenManifest(**latest, run) : latest.status();
  if (!manifest.ok()) return nullptr;
  PackHolds holds = *(*latest)->packs;  // A copy: retention need not wait, as it does for a reader.
  lock.Release();
  std::vector<bool> present;
  for (const v1::PackRef& ref : manifest->root().packs()) {
    present.push_back(packs_.IsThere(*holds[present.size()], ref.length()));
  }
  const Base::Sound sound = [holds = std::move(holds)](uint32_t pack) {
    if (!holds[pack]->suspect) return absl::OkStatus();
    return Error(Code::kAborted, "it refers to ", holds[pack]->path,
                 ", which has just failed a check; save again, and those bytes will be sent");
  };
  return std::make_unique<Base>(*std::move(manifest), std::move(present), sound,
                                options_.reference_age);
}

absl::Status FileCatalog::List(const v1::ListRequest& request, const Visible& visible,
                               v1::ListReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (RunKey(request.run()) == uncertain_ && visible(request.run())) return frozen_;
  ListPage(runs_, request, visible, reply);
  return absl::OkStatus();
}

absl::Status FileCatalog::Survey(const Visible& visible, v1::SurveyReply& reply) {
  ASSIGN_OR_RETURN(const uint64_t free, packs_.TotalFreeBytes());
  reply.set_replicas(1);
  v1::SurveyReply::Node& node = *reply.add_nodes();
  node.set_id(id_);
  node.set_up(true);
  node.set_free_bytes(free);
  node.set_stored_bytes(packs_.AccountedBytes());
  const absl::MutexLock lock(&mutex_);
  node.set_trouble(std::string(frozen_.message()));
  for (const auto& [key, steps] : runs_) {
    for (const auto& [step, record] : steps) {
      const std::string& run = record.summary.run();
      if (visible(run)) Tally(record.summary, Describe(record, run).suspect() ? 0 : 1, reply);
    }
  }
  return absl::OkStatus();
}

absl::Status FileCatalog::Overview(const Visible& visible, v1::OverviewReply& reply) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [key, steps] : runs_) {
    v1::OverviewReply::Run* run = nullptr;
    std::set<Id> packs;
    uint64_t manifests = 0;
    for (const auto& [step, record] : steps) {
      if (!record.damage.empty() || !visible(record.summary.run())) continue;
      run = &(*reply.mutable_runs())[record.summary.run()];
      run->set_latest_unix_ms(record.summary.created_unix_ms());
      for (const PackHold& pack : *record.packs) packs.insert(pack->id);
      manifests += record.space->bytes();
    }
    if (run != nullptr) run->set_disk_bytes(manifests + packs_.AccountedBytes(packs));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> FileCatalog::Remove(const std::string& run, std::optional<int64_t> step) {
  std::vector<int64_t> steps;
  {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(Lookup(RequestFor(run, step)).status());
    ASSIGN_OR_RETURN(steps, StepsToRemove(StepsOf(run), run, step));
    RETURN_IF_ERROR(Drop(RunKey(run), steps));
  }
  packs_.Collect();
  return steps.size();
}

absl::Status FileCatalog::Pin(const std::string& run, int64_t step, bool pinned) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  ASSIGN_OR_RETURN(Record* const record, Lookup(RequestFor(run, step)));
  // An earlier call may have failed half way, so the disk is changed whatever the record says.
  const std::string name = PinName(record->summary);
  if (pinned) {
    // Its name appears only once it is synced, since start-up believes that name.
    const std::string temporary = PathOf(TemporaryName(record->summary));
    RETURN_IF_ERROR(disk_.Remove(temporary));
    ASSIGN_OR_RETURN(const std::shared_ptr<File> file,
                     disk_.Create(temporary, Disk::Mode::kBuffered));
    RETURN_IF_ERROR(file->Sync());
    RETURN_IF_ERROR(disk_.Rename(temporary, PathOf(name)));
  } else {
    RETURN_IF_ERROR(Unlink(name));
  }
  RETURN_IF_ERROR(Sync(RunKey(run)));
  record->pinned = pinned;
  return absl::OkStatus();
}

}  // namespace ckptd::server
