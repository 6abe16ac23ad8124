#include "server/catalog/catalog.h"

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

namespace ckptd::server {
namespace {

constexpr size_t kListPage = 2000;

std::string Label(const std::string& run, int64_t step) {
  return absl::StrCat("step ", step, " of the run ", Quote(run));
}

absl::Status Pinned(const std::string& run, int64_t step) {
  return Error(Code::kAlreadyExists, Label(run, step), " is pinned; unpin it first");
}

v1::Checkpoint Describe(const Record& record, const std::string& run) {
  v1::Checkpoint checkpoint;
  *checkpoint.mutable_summary() = record.summary;
  checkpoint.mutable_summary()->set_run(run);
  checkpoint.set_pinned(record.pinned);
  checkpoint.set_damage(record.damage);
  const auto failed = [](const PackHold& pack) { return pack->suspect || pack->path.empty(); };
  checkpoint.set_suspect(!record.damage.empty() || record.suspect ||
                         std::ranges::any_of(*record.packs, failed));
  return checkpoint;
}

// Empty if every manifest of the run is damaged.
std::string RunName(const Steps& steps) {
  for (const auto& [step, record] : steps) {
    if (record.damage.empty()) return record.summary.run();
  }
  return "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Open(Disk& disk, std::string directory,
                                                       Packs& packs, Options options) {
  std::unique_ptr<Catalog> catalog(
      new Catalog(disk, std::move(directory), packs, std::move(options)));
  RETURN_IF_ERROR(catalog->Recover());
  catalog->Tidy();
  return catalog;
}

absl::Status Catalog::Recover() {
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

absl::StatusOr<Catalog::Target> Catalog::Prepare(const std::string& run,
                                                 std::optional<int64_t> step, bool overwrite) {
  const absl::MutexLock lock(&mutex_);
  Target target{.step = step.value_or(0)};
  if (const auto found = runs_.find(RunKey(run)); found != runs_.end()) {
    const auto& [latest, record] = *found->second.rbegin();
    if (!step) target.step = latest + (latest < INT64_MAX ? 1 : 0);
    if (overwrite && step == latest) target.replaces = record.summary.id();
  }
  RETURN_IF_ERROR(CheckTarget(run, target));
  return target;
}

absl::Status Catalog::CheckTarget(const std::string& run, const Target& target) const {
  RETURN_IF_ERROR(frozen_);
  const auto found = runs_.find(RunKey(run));
  if (found == runs_.end()) return absl::OkStatus();
  const auto& [latest, record] = *found->second.rbegin();
  if (target.step > latest) return absl::OkStatus();
  if (target.step < latest) {
    return Error(Code::kAlreadyExists, Label(run, target.step), " is below its latest, ", latest,
                 "; save under another run name to fork it, or remove the later steps with "
                 "\"ckpt rm\"");
  }
  if (target.replaces != record.summary.id()) {
    return Error(Code::kAlreadyExists, Label(run, latest),
                 target.replaces.empty() ? " exists; save a later step, or ask to overwrite it"
                                         : " was overwritten by another save meanwhile");
  }
  return record.pinned ? Pinned(run, latest) : absl::OkStatus();
}

absl::Status Catalog::Commit(Draft::Finished finished, const std::string& replaces) {
  v1::Root& root = finished.manifest.root;
  {
    const absl::MutexLock lock(&mutex_);
    const absl::StatusOr<Record*> old = Lookup(root.summary().run(), root.summary().step());
    root.set_generation(old.ok() ? (*old)->generation + 1 : 0);
  }
  Record record{.summary = root.summary(),
                .generation = root.generation(),
                .keep_last = root.keep_last(),
                .file = ManifestName(root.summary()),
                .packs = std::make_shared<PackHolds>(std::move(finished.packs)),
                .space = std::make_shared<Charge>(std::move(finished.space))};
  AccountFor(root, packs_);
  record.space->Set(0);
  const std::string temporary = PathOf(TemporaryName(record.summary));
  absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<File> file,
                     disk_.Create(temporary, Disk::Mode::kBuffered));
    RETURN_IF_ERROR(WriteManifest(*file, std::move(finished.manifest)));
    ASSIGN_OR_RETURN(const uint64_t size, file->Size());
    RETURN_IF_ERROR(record.space->Add(size));
    RETURN_IF_ERROR(file->Sync());
    return Publish(std::move(record), replaces);
  }();
  if (!status.ok() && !absl::IsUnknown(status)) disk_.Remove(temporary).IgnoreError();
  return status;
}

absl::Status Catalog::Publish(Record record, const std::string& replaces) {
  const std::string run = record.summary.run();
  const std::string key = RunKey(run);
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckTarget(run, {record.summary.step(), replaces}));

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

void Catalog::Freeze(const std::string& key, const absl::Status& cause) {
  frozen_ =
      Error(Code::kUnavailable, "the store is read-only until ckptd restarts: ", cause.message());
  uncertain_ = key;
  frozen_packs_ = packs_.HoldAll();
  Log(Level::kError, frozen_.message());
}

// An unlink may fail and happen all the same. Retention must not count that checkpoint as kept.
absl::Status Catalog::Unlink(const std::string& name) {
  absl::Status removed = disk_.Remove(PathOf(name));
  if (removed.ok()) return removed;
  const absl::StatusOr<std::vector<std::string>> left = disk_.List(directory_);
  return left.ok() && std::ranges::count(*left, name) == 0 ? absl::OkStatus() : removed;
}

absl::Status Catalog::Sync(const std::string& key) {
  if (const absl::Status synced = disk_.SyncDirectory(directory_); !synced.ok()) {
    Freeze(key, synced);
  }
  return frozen_;
}

absl::Status Catalog::DropReplaced(const std::string& key, Record& record) {
  if (record.replaced_files.empty()) return absl::OkStatus();
  for (const std::string& name : record.replaced_files) RETURN_IF_ERROR(Unlink(name));
  RETURN_IF_ERROR(Sync(key));
  record.replaced_files.clear();
  return absl::OkStatus();
}

absl::Status Catalog::Drop(const std::string& key, const std::vector<int64_t>& steps) {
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

bool Catalog::AnyDamaged() const {
  return std::ranges::any_of(runs_, [](const auto& run) {
    return std::ranges::any_of(run.second,
                               [](const auto& at) { return !at.second.damage.empty(); });
  });
}

void Catalog::Retain(const std::string& key) {
  owed_.erase(key);
  const auto found = runs_.find(key);
  if (found == runs_.end() || !frozen_.ok()) return;
  const Steps& steps = found->second;
  const int64_t keep = steps.rbegin()->second.keep_last;
  if (keep == 0 || std::cmp_less_equal(steps.size(), keep)) return;

  const bool paused = AnyDamaged();
  std::vector<int64_t> expired;
  for (auto at = steps.begin(), kept = std::prev(steps.end(), keep); at != kept; ++at) {
    const Record& record = at->second;
    if (record.pinned) continue;
    if (paused || record.packs.use_count() > 1 || options_.clock() < record.retain_until) {
      owed_.insert(key);
    } else {
      expired.push_back(at->first);
    }
  }
  // The run's next commit tries again.
  if (const absl::Status dropped = Drop(key, expired); !dropped.ok()) {
    Log(Level::kWarning, "retention failed: ", dropped.message());
  }
}

void Catalog::Tidy() {
  {
    const absl::MutexLock lock(&mutex_);
    for (const std::string& key : std::exchange(owed_, {})) Retain(key);
  }
  packs_.Collect();
}

absl::StatusOr<Record*> Catalog::Lookup(const std::string& run, std::optional<int64_t> step) {
  v1::FindRequest request;
  request.set_run(run);
  if (step) request.set_step(*step);
  return Lookup(request);
}

absl::StatusOr<Record*> Catalog::Lookup(const v1::Summary& which) {
  ASSIGN_OR_RETURN(Record* const record, Lookup(which.run(), which.step()));
  if (record->summary.id() == which.id()) return record;
  return Error(Code::kNotFound, Label(which.run(), which.step()), " was overwritten");
}

absl::StatusOr<Record*> Catalog::Lookup(const v1::FindRequest& request) {
  const std::string key = RunKey(request.run());
  Steps none;
  Steps& steps = runs_.contains(key) ? runs_[key] : none;
  const auto has_id = [&](const auto& at) { return at.second.summary.id() == request.id(); };
  auto found = steps.end();
  if (request.has_step()) {
    found = steps.find(request.step());
  } else if (request.has_id()) {
    found = std::ranges::find_if(steps, has_id);
  } else if (!steps.empty() && key != uncertain_) {
    found = std::prev(steps.end());
  }
  if (found != steps.end()) return &found->second;
  if (key == uncertain_) return frozen_;

  const std::string run = absl::StrCat("the run ", Quote(request.run()));
  if (steps.empty()) return Error(Code::kNotFound, run, " has no checkpoints");
  return Error(Code::kNotFound, run, " has no ",
               request.has_id() ? "checkpoint " + absl::BytesToHexString(request.id())
                                : absl::StrCat("step ", request.step()),
               "; its latest step is ", steps.rbegin()->first);
}

absl::StatusOr<Manifest> Catalog::OpenManifest(const Record& record, const std::string& run) const {
  const std::string damaged = Label(run, record.summary.step()) + " is damaged: ";
  if (!record.damage.empty()) return Error(Code::kDataLoss, damaged, record.damage);
  const std::string path = PathOf(record.file);
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, disk_.Open(path, Disk::Mode::kBuffered));
  absl::StatusOr<Manifest> manifest = Manifest::Open(std::move(file));
  return manifest.ok() ? manifest : Annotate(manifest.status(), damaged + path);
}

absl::StatusOr<Catalog::Found> Catalog::Find(const v1::FindRequest& request) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Record* const record, Lookup(request));
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(*record, request.run()));
  std::shared_ptr<Reader::Parts> parts = record->parts.lock();
  if (parts == nullptr) record->parts = parts = std::make_shared<Reader::Parts>();
  return Found{Describe(*record, request.run()),
               std::make_shared<Reader>(std::move(manifest), packs_, cache_, record->packs, parts)};
}

absl::StatusOr<std::shared_ptr<Reader>> Catalog::Peek(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const Record* record, Lookup(which));
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(*record, which.run()));
  return std::make_shared<Reader>(std::move(manifest), packs_, cache_,
                                  std::make_shared<PackHolds>(*record->packs),
                                  std::make_shared<Reader::Parts>());
}

bool Catalog::Has(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  return Lookup(which).ok();
}

void Catalog::Suspect(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  if (const absl::StatusOr<Record*> record = Lookup(which); record.ok()) (*record)->suspect = true;
}

std::unique_ptr<Base> Catalog::BaseFor(const std::string& run) {
  absl::ReleasableMutexLock lock(&mutex_);
  const absl::StatusOr<Record*> latest = Lookup(run, std::nullopt);
  absl::StatusOr<Manifest> manifest = latest.ok() ? OpenManifest(**latest, run) : latest.status();
  if (!manifest.ok()) return nullptr;
  PackHolds holds = *(*latest)->packs;  // A copy: retention need not wait, as it does for a reader.
  lock.Release();
  return std::make_unique<Base>(*std::move(manifest), std::move(holds), packs_,
                                options_.reference_age);
}

absl::Status Catalog::List(const v1::ListRequest& request,
                           const std::function<bool(const std::string& run)>& visible,
                           v1::ListReply& reply) {
  const std::string own_key = RunKey(request.run());
  const absl::MutexLock lock(&mutex_);
  if (own_key == uncertain_ && visible(request.run())) return frozen_;
  std::multimap<std::string, const Steps*> listed;
  for (const auto& [key, steps] : runs_) {
    std::string name = key == own_key ? request.run() : RunName(steps);
    if ((key == own_key || (request.under() && Covers(request.run(), name))) && visible(name)) {
      listed.emplace(std::move(name), &steps);
    }
  }
  const v1::Summary& after = request.after();
  for (auto run = listed.lower_bound(after.run()); run != listed.end(); ++run) {
    const auto& [name, steps] = *run;
    const bool resumed = request.has_after() && name == after.run();
    for (auto at = resumed ? steps->upper_bound(after.step()) : steps->begin(); at != steps->end();
         ++at) {
      reply.set_more(reply.checkpoints_size() == kListPage);
      if (reply.more()) return absl::OkStatus();
      *reply.add_checkpoints() = Describe(at->second, name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Catalog::Remove(const std::string& run, std::optional<int64_t> step) {
  std::vector<int64_t> steps;
  {
    const std::string key = RunKey(run);
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(Lookup(run, step).status());
    for (const auto& [other, record] : runs_[key]) {
      if (step.value_or(other) != other) continue;
      if (record.pinned) return Pinned(run, other);
      steps.push_back(other);
    }
    RETURN_IF_ERROR(Drop(key, steps));
  }
  packs_.Collect();
  return steps.size();
}

absl::Status Catalog::Pin(const std::string& run, int64_t step, bool pinned) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  ASSIGN_OR_RETURN(Record* const record, Lookup(run, step));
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
