// Starting the catalog, and looking things up in it. The other file_catalog_*.cc have the rest.
#include "server/catalog/local/file_catalog.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "server/catalog/local/file_transaction.h"
#include "server/catalog/local/recovery.h"

namespace ckptd::server {
namespace {

// What a reader needs of a record, and may use without `mutex_`.
Record CopyForReading(const Record& record) {
  return {.summary = record.summary,
          .file = record.file,
          .packs = record.packs,
          .damage = record.damage};
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileCatalog>> FileCatalog::Open(Directories& directories,
                                                               PackStore& packs, Options options) {
  std::unique_ptr<FileCatalog> catalog(new FileCatalog(directories, packs, std::move(options)));
  RETURN_IF_ERROR(catalog->Load());
  catalog->Tidy();
  return catalog;
}

absl::Status FileCatalog::Load() {
  // What a killed ckptd renamed or unlinked must be durable before anything is built on it.
  RETURN_IF_ERROR(directory_.SyncDirectory(directory_.path()));
  RETURN_IF_ERROR(FinishRewinds(directory_));
  ASSIGN_OR_RETURN(Recovered recovered, Recover(directory_, packs_, id_));
  RETURN_IF_ERROR(LoadArchiveState());
  for (const auto& [name, gone] : recovered.removed) {
    if (options_.archive == nullptr && !gone.archived) continue;
    const absl::MutexLock lock(&unlisted_mutex_);
    const Removed& removed = removed_[gone.summary.id()] = {gone.summary, gone.entry};
    recovered.tombstones[name].push_back(removed.keeps_tombstone);
  }
  for (const auto& [name, holds] : recovered.tombstones) tombstones_.Add(PathOf(name), "", holds);
  for (auto& [key, steps] : recovered.runs) {
    for (auto& [step, record] : steps) {
      record.retain_until = options_.clock() + options_.grace;
      if (!record.damage.empty()) {
        Log(Level::kError, "damaged manifest ", record.damage, "; \"ckpt rm URL --id ",
            absl::BytesToHexString(record.summary.id()), "\" removes it");
      }
      RETURN_IF_ERROR(DropReplaced(key, record));
    }
  }
  if (const std::vector<std::string> aside = packs_.PathsSetAside(); !aside.empty()) {
    Log(Level::kWarning,
        "packs that no manifest names are set aside: ", ListSome(aside, aside.size()),
        ". If manifests are missing, put them back and restart ckptd; if not, delete these files");
  }
  const absl::MutexLock lock(&mutex_);
  const absl::MutexLock unlisted(&unlisted_mutex_);
  aside_ids_.merge(recovered.aside_ids);
  aside_packs_ = std::move(recovered.aside_packs);
  runs_ = std::move(recovered.runs);
  for (const auto& [key, steps] : runs_) owed_.insert(key);
  return absl::OkStatus();
}

bool FileCatalog::IsSound() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(runs_, [](const auto& run) {
    return std::ranges::all_of(run.second, [](const auto& at) { return at.second.damage.empty(); });
  });
}

const Steps& FileCatalog::StepsOf(const std::string& key) const {
  static const auto* const none = new Steps();
  const auto found = runs_.find(key);
  return found == runs_.end() ? *none : found->second;
}

absl::StatusOr<SaveTarget> FileCatalog::Prepare(const v1::BeginSaveRequest& request) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  return TargetIn(StepsOf(RunKey(request.run())), request);
}

std::shared_ptr<SaveTransaction> FileCatalog::Begin(const v1::BeginSaveRequest& request,
                                                    const SaveTarget& target, const Id& id,
                                                    Charge memory) {
  return std::make_shared<FileTransaction>(*this, packs_, request, id, target.replaces,
                                           std::move(memory));
}

absl::Status FileCatalog::Recall(const std::string& run, const std::string& id) {
  v1::FindRequest request = RequestFor(run, std::nullopt);
  request.set_id(id);
  const absl::MutexLock lock(&mutex_);
  return Lookup(request).status();
}

absl::StatusOr<Record*> FileCatalog::Lookup(const v1::Summary& which) {
  ASSIGN_OR_RETURN(Record* const record, Lookup(RequestFor(which.run(), which.step())));
  if (record->summary.id() == which.id()) return record;
  return Error(Code::kNotFound, Label(which.run(), which.step()), " was overwritten");
}

absl::StatusOr<Record*> FileCatalog::LookupToChange(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(frozen_);
  return Lookup(which);
}

absl::StatusOr<Record*> FileCatalog::Lookup(const v1::FindRequest& request) {
  const std::string key = RunKey(request.run());
  const absl::StatusOr<int64_t> step = FindIn(StepsOf(key), request);
  const bool latest = !request.has_step() && !request.has_id();
  if (uncertain_.contains(key) && (latest || !step.ok())) return frozen_;
  RETURN_IF_ERROR(step.status());
  return &runs_[key][*step];
}

absl::StatusOr<Manifest> FileCatalog::OpenManifest(const Record& record, const std::string& run) {
  const std::string path = PathOf(record.file);
  v1::Summary summary = record.summary;
  summary.set_run(run);
  std::string damage = record.damage;
  if (damage.empty()) {
    absl::StatusOr<Manifest> manifest = OpenManifestIn(directory_, record.file);
    if (manifest.ok() || absl::IsUnavailable(manifest.status())) return manifest;
    const absl::MutexLock lock(&mutex_);
    if (const absl::StatusOr<Record*> now = Lookup(summary);
        !now.ok() || (*now)->leaving || (*now)->only_archived) {
      return Error(Code::kUnavailable, Label(run, summary.step()), " is being removed");
    }
    damage = absl::StrCat(path, ": ", manifest.status().message());
  }
  return Error(Code::kDataLoss, Label(run, summary.step()), " is damaged: ", damage, "; ",
               SetDamaged(summary, true));
}

absl::StatusOr<Catalog::Found> FileCatalog::Find(const v1::FindRequest& request) {
  absl::ReleasableMutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Record* const listed, Lookup(request));
  if (listed->leaving) {
    return Error(Code::kUnavailable, Label(request.run(), listed->summary.step()),
                 " is being removed");
  }
  const v1::Checkpoint checkpoint = Describe(*listed, request.run());
  if (listed->only_archived) {
    lock.Release();
    return FindInArchive(checkpoint.summary());
  }
  const std::shared_ptr<CheckpointReader::Parts> parts = listed->ShareParts();
  const Record record = CopyForReading(*listed);
  lock.Release();
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(record, request.run()));
  return ForReader(checkpoint, std::move(manifest), record.packs, parts);
}

Catalog::Found FileCatalog::ForReader(const v1::Checkpoint& checkpoint, Manifest manifest,
                                      std::shared_ptr<const PackHolds> holds,
                                      std::shared_ptr<CheckpointReader::Parts> parts) {
  Found found{checkpoint, std::make_shared<CheckpointReader>(std::move(manifest), packs_, cache_,
                                                             std::move(holds), std::move(parts))};
  found.assess = [this, reader = found.reader](bool whole) {
    if (whole == reader->found_damage()) return std::string();
    return SetDamaged(reader->manifest().root().summary(), !whole);
  };
  return found;
}

absl::StatusOr<std::shared_ptr<CheckpointReader>> FileCatalog::Peek(const v1::Summary& which) {
  absl::ReleasableMutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const Record* listed, Lookup(which));
  if (listed->only_archived) return absl::NotFoundError("it is only in the archive");
  Record record = CopyForReading(*listed);
  record.packs = std::make_shared<PackHolds>(*record.packs);
  lock.Release();
  ASSIGN_OR_RETURN(Manifest manifest, OpenManifest(record, which.run()));
  return std::make_shared<CheckpointReader>(std::move(manifest), packs_, cache_, record.packs,
                                            std::make_shared<CheckpointReader::Parts>());
}

bool FileCatalog::Has(const v1::Summary& which) {
  const absl::MutexLock lock(&mutex_);
  const absl::StatusOr<Record*> record = Lookup(which);
  return record.ok() && !(*record)->only_archived;
}

std::unique_ptr<PreviousCheckpoint> FileCatalog::PreviousOf(const std::string& run) {
  absl::ReleasableMutexLock lock(&mutex_);
  const absl::StatusOr<Record*> latest = Lookup(RequestFor(run, std::nullopt));
  if (!latest.ok() || (*latest)->only_archived) return nullptr;
  Record record = CopyForReading(**latest);
  // Copies: retention need not wait, as it does for a reader.
  PackHolds holds = *std::exchange(record.packs, nullptr);
  lock.Release();
  absl::StatusOr<Manifest> manifest = OpenManifest(record, run);
  if (!manifest.ok()) return nullptr;
  std::vector<bool> present;
  for (const v1::PackRef& ref : manifest->root().packs()) {
    present.push_back(packs_.IsThere(holds[present.size()]->id, ref.length()).value_or(false));
  }
  const PreviousCheckpoint::Sound sound = [this, holds = std::move(holds)](uint32_t pack) {
    if (!holds[pack]->present)
      return absl::UnavailableError("it refers to a pack whose disk has just gone away");
    if (!holds[pack]->suspect) return absl::OkStatus();
    return Error(Code::kAborted, "it refers to ", packs_.NameOf(holds[pack]->id),
                 ", which has just failed a check; save again, and those bytes will be sent");
  };
  return std::make_unique<PreviousCheckpoint>(*std::move(manifest), std::move(present), sound,
                                              options_.reference_age);
}

absl::Status FileCatalog::List(const v1::ListRequest& request, const Visible& visible,
                               v1::ListReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (uncertain_.contains(RunKey(request.run())) && visible(request.run())) return frozen_;
  ListPage(runs_, request, visible, reply);
  return absl::OkStatus();
}

absl::Status FileCatalog::WithSteps(const std::string& run,
                                    const std::function<void(const Steps&)>& look) {
  const std::string key = RunKey(run);
  const absl::MutexLock lock(&mutex_);
  if (uncertain_.contains(key)) return frozen_;
  look(StepsOf(key));
  return absl::OkStatus();
}

absl::Status FileCatalog::Survey(const Visible& visible, v1::SurveyReply& reply) {
  const absl::StatusOr<uint64_t> free = packs_.volumes().TotalFreeBytes();
  reply.set_replicas(1);
  v1::SurveyReply::Node& node = *reply.add_nodes();
  node.set_id(id_);
  node.set_up(true);
  node.set_free_bytes(free.value_or(0));
  node.set_stored_bytes(packs_.AccountedBytes());
  node.set_stray_stripes(packs_.PathsSetAside().size());
  const absl::MutexLock lock(&mutex_);
  node.set_trouble(std::string(free.ok() ? frozen_.message() : free.status().message()));
  for (const auto& [key, steps] : runs_) {
    const std::string run = RunName(steps);
    if (!visible(run)) continue;
    for (const auto& [step, record] : steps) {
      const v1::Checkpoint checkpoint = Describe(record, run);
      Tally(checkpoint.summary(), checkpoint.suspect() ? 0 : 1, reply);
    }
  }
  return absl::OkStatus();
}

absl::Status FileCatalog::Overview(const Visible& visible, v1::OverviewReply& reply) {
  DescribeQuotas(packs_.quotas(), reply);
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

}  // namespace ckptd::server
