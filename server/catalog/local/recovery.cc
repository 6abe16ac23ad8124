#include "server/catalog/local/recovery.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/id.h"
#include "common/log.h"
#include "common/text.h"
#include "server/catalog/manifest.h"
#include "server/store/packs/pack_ids.h"

namespace ckptd::server {
namespace {

struct ManifestFile {
  std::string run_key;
  Record record;  // Without holds.
  v1::Root root;  // Empty if it is damaged.
  uint64_t bytes = 0;
};

absl::StatusOr<ManifestFile> ReadManifestFile(ManifestDirectory& directory,
                                              const std::string& name) {
  const std::string path = directory.PathOf(name);
  const std::vector<std::string> fields = absl::StrSplit(name, '-');
  const std::optional<Id> id = ClassifyName(name).second;
  int64_t step = 0;
  if (fields.size() != 3 || !id || !absl::SimpleAtoi(fields[1], &step)) {
    return Error(Code::kDataLoss, Printable(path),
                 " is not named as a manifest is; give each copy back its name, or move them away");
  }
  absl::StatusOr<Manifest> manifest = OpenManifestIn(directory, name);
  const bool is_entry = name.ends_with(kEntrySuffix);
  if (manifest.ok()) {
    const std::string right = (is_entry ? EntryName : ManifestName)(manifest->root().summary());
    if (right != name) manifest = Error(Code::kDataLoss, "it should be named ", right);
  }
  absl::Status failure = Annotate(manifest.status(), path);
  if (absl::IsUnimplemented(failure) || absl::IsUnavailable(failure)) return failure;

  ManifestFile file{
      .run_key = fields[0],
      .record = {.file = name, .archived = is_entry && manifest.ok(), .only_archived = is_entry}};
  Record& record = file.record;
  if (!manifest.ok()) {
    record.summary.set_step(step);
    record.summary.set_id(id->Bytes());
    record.damaged = true;
    record.damage = std::string(failure.message());
    return file;
  }
  file.root = manifest->root();
  file.root.clear_parts();
  file.bytes = manifest->file_bytes();
  record.summary = file.root.summary();
  record.generation = file.root.generation();
  record.keep_last = file.root.keep_last();
  return file;
}

std::string PrefixOfOwnPacks(const Record& record) {
  return PackPrefixOf(Id::FromBytes(record.summary.id()).value_or(Id()));
}

// Runs share no packs, and a checkpoint uses none that a later one wrote.
PackHolds HoldWhatItMightUse(const ManifestFile& damaged, const std::vector<ManifestFile>& files,
                             const std::vector<v1::Root>& removed, PackStore& packs) {
  std::set<std::string> ids;
  for (const v1::Root& root : removed) {
    if (RunKey(root.summary().run()) != damaged.run_key) continue;
    for (const v1::PackRef& pack : root.packs()) ids.insert(pack.id());
  }
  std::vector<std::string> later;
  for (const ManifestFile& other : files) {
    if (other.run_key != damaged.run_key) continue;
    for (const v1::PackRef& pack : other.root.packs()) ids.insert(pack.id());
    if (other.record.summary.step() > damaged.record.summary.step()) {
      later.push_back(PrefixOfOwnPacks(other.record));
    }
  }
  PackHolds holds = packs.HoldStartingWith(PrefixOfOwnPacks(damaged.record));
  for (const std::string& id : ids) {
    if (std::ranges::none_of(later, [&](const auto& prefix) { return id.starts_with(prefix); })) {
      holds.push_back(packs.Hold(Id::FromBytes(id).value_or(Id())));
    }
  }
  return holds;
}

PackHolds HoldPacksOf(const v1::Root& root, PackStore& packs) {
  PackHolds holds;
  for (const v1::PackRef& pack : root.packs()) holds.push_back(HoldFor(pack, packs));
  return holds;
}

// An entry keeps none. Those that it names are held for now, so that they are freed and not set
// aside.
PackHolds HoldWhatItHasLeft(const v1::Root& entry, PackStore& packs) {
  PackHolds holds;
  for (const v1::PackRef& pack : entry.packs()) {
    if (packs.Has(Id::FromBytes(pack.id()).value_or(Id()))) {
      holds.push_back(HoldFor(pack, packs));
    } else {
      packs.NoteGarbage(pack.id());
    }
  }
  return holds;
}

std::set<std::string> IdsSetAside(const std::set<std::string>& names) {
  std::set<std::string> ids;
  for (absl::string_view name : names) {
    if (!absl::ConsumeSuffix(&name, kSetAsideSuffix)) continue;
    if (const std::optional<Id> id = ClassifyName(name).second) ids.insert(id->Bytes());
  }
  return ids;
}

absl::StatusOr<PackHolds> HoldWhatItUses(ManifestFile& file, PackStore& packs) {
  for (const v1::PackRef& pack : file.root.packs()) {
    RETURN_IF_ERROR(packs.TakeBack(Id::FromBytes(pack.id()).value_or(Id())));
  }
  PackHolds holds = HoldPacksOf(file.root, packs);
  AccountFor(file.root, packs);
  file.record.space = std::make_shared<Charge>(packs.SpaceFor(file.root.summary().run()));
  file.record.space->Set(file.bytes);
  return holds;
}

// An overwrite that was cut short leaves two manifests of a step, of which the newer has the higher
// generation. Otherwise one is set aside. A damaged one may be the newer, so it stays.
absl::Status Insert(ManifestDirectory& directory, Steps& steps, Record record) {
  const auto [at, added] = steps.try_emplace(record.summary.step(), record);
  if (added) return absl::OkStatus();
  Record& kept = at->second;
  const auto rank = [](const Record& one) {
    return std::tuple(!one.damage.empty(), one.summary.created_unix_ms(), one.generation);
  };
  if (rank(record) > rank(kept)) {
    std::swap(kept, record);
    kept.replaced = std::move(record.replaced);
  }
  if (kept.damage.empty() && kept.generation > record.generation && !record.pinned) {
    kept.replaced.push_back(std::make_shared<Record>(std::move(record)));
    return absl::OkStatus();
  }
  const std::string path = directory.PathOf(record.file);
  Log(Level::kWarning, kept.file, " is of the same step as ", path, ", which is set aside as ",
      path, kSetAsideSuffix);
  return directory.Rename(path, path + kSetAsideSuffix);
}

// Of a manifest that no longer counts. It is empty if that is damaged.
absl::StatusOr<v1::Root> RootIfReadable(ManifestDirectory& directory, const std::string& name) {
  const absl::StatusOr<Manifest> manifest = OpenManifestIn(directory, name);
  if (absl::IsUnavailable(manifest.status())) return manifest.status();
  return manifest.ok() ? manifest->root() : v1::Root();
}

absl::StatusOr<PackHolds> HoldForManifestsSetAside(ManifestDirectory& directory, PackStore& packs) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, directory.List(directory.path()));
  PackHolds holds;
  for (const std::string& name : names) {
    if (!name.ends_with(kSetAsideSuffix)) continue;
    Log(Level::kWarning, directory.PathOf(name), " is set aside, and is not served");
    ASSIGN_OR_RETURN(const v1::Root root, RootIfReadable(directory, name));
    std::ranges::move(HoldPacksOf(root, packs), std::back_inserter(holds));
  }
  return holds;
}

}  // namespace

std::string EntryBeside(const std::string& name) {
  return name.substr(0, name.rfind('.')) + kEntrySuffix;
}

absl::StatusOr<Manifest> OpenManifestIn(ManifestDirectory& directory, const std::string& name) {
  std::vector<std::shared_ptr<File>> files = directory.OpenAll(name);
  if (files.empty()) {
    ASSIGN_OR_RETURN(files.emplace_back(), directory.Open(name, Disk::Mode::kBuffered));
  }
  // The scrubber mends a copy that is wrong.
  return Manifest::Open(files[0], {[files] { return files; }, [](const File& /*copy*/) {}});
}

void MendManifestIn(ManifestDirectory& directory, const std::string& name) {
  const absl::Status mended = directory.Mend(name, [](std::shared_ptr<File> file) {
    ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Open(std::move(file)));
    return manifest.Check();
  });
  if (!mended.ok()) Log(Level::kWarning, "cannot mend a manifest: ", mended.message());
}

absl::Status FinishRewinds(ManifestDirectory& directory) {
  ASSIGN_OR_RETURN(const std::vector<std::string> listed, directory.List(directory.path()));
  std::set<std::string> left(listed.begin(), listed.end());
  for (const std::string& rewind : listed) {
    if (!rewind.ends_with(kRewindSuffix)) continue;
    ASSIGN_OR_RETURN(const std::shared_ptr<File> file,
                     directory.Open(rewind, Disk::Mode::kBuffered));
    ASSIGN_OR_RETURN(const uint64_t size, file->Size());
    ASSIGN_OR_RETURN(const std::string lines, ReadString(*file, 0, size));
    const std::vector<std::string> names = absl::StrSplit(lines, '\n');
    for (const std::string& name : names) {
      const auto [kind, id] = ClassifyName(name);
      if ((kind != NameKind::kManifest && kind != NameKind::kEntry) || !id || left.erase(name) == 0)
        continue;
      Log(Level::kInfo, "removing ", name, ", to finish a rewind");
      RETURN_IF_ERROR(directory.Rename(name, id->Hex() + kTombstoneSuffix));
    }
    RETURN_IF_ERROR(directory.SyncDirectory(directory.path()));
    RETURN_IF_ERROR(directory.Remove(rewind));
  }
  return absl::OkStatus();
}

absl::StatusOr<Recovered> Recover(ManifestDirectory& directory, PackStore& packs,
                                  const std::string& store) {
  ASSIGN_OR_RETURN(const std::vector<std::string> listed, directory.List(directory.path()));
  std::set<std::string> names(listed.begin(), listed.end());
  std::vector<ManifestFile> files;
  std::set<Id> listed_ids;
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (kind != NameKind::kManifest) continue;
    ASSIGN_OR_RETURN(files.emplace_back(), ReadManifestFile(directory, name));
    files.back().record.archived =
        files.back().record.damage.empty() && names.contains(EntryBeside(name));
    listed_ids.insert(*id);
  }

  Recovered recovered{.aside_ids = IdsSetAside(names)};
  std::map<Id, std::string> left_entries;
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (kind != NameKind::kEntry || !id || listed_ids.contains(*id)) continue;
    if (names.contains(id->Hex() + kTombstoneSuffix)) {
      left_entries[*id] = name;
    } else if (!recovered.aside_ids.contains(id->Bytes())) {
      ASSIGN_OR_RETURN(files.emplace_back(), ReadManifestFile(directory, name));
    }
  }

  std::vector<v1::Root> removed;
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (!id || (kind != NameKind::kTemporary && kind != NameKind::kTombstone)) continue;
    v1::Root root;
    if (kind == NameKind::kTombstone) {
      ASSIGN_OR_RETURN(root, RootIfReadable(directory, name));
    }
    if (!root.has_summary()) packs.NoteGarbage(PackPrefixOf(*id));
    recovered.tombstones[name] =
        root.has_summary() ? HoldPacksOf(root, packs) : packs.HoldStartingWith(PackPrefixOf(*id));
    if (kind == NameKind::kTombstone && !listed_ids.contains(*id)) {
      const std::string& entry = left_entries[*id];
      recovered.removed[name] = {root.summary(), entry,
                                 !entry.empty() || !root.archived_by().empty()};
      recovered.removed[name].summary.set_id(id->Bytes());
    }
    removed.push_back(std::move(root));
  }

  // The sound ones first, since they may take packs back.
  std::ranges::stable_partition(files, [](const auto& file) { return file.record.damage.empty(); });
  std::vector<PackHolds> evicted;
  for (ManifestFile& file : files) {
    PackHolds holds;
    if (file.record.only_archived) {
      evicted.push_back(HoldWhatItHasLeft(file.root, packs));
      file.record.space = std::make_shared<Charge>();
      file.record.adopted = file.record.archived && file.root.archived_by() != store;
    } else {
      ASSIGN_OR_RETURN(holds, file.record.damage.empty()
                                  ? HoldWhatItUses(file, packs)
                                  : HoldWhatItMightUse(file, files, removed, packs));
    }
    Record record = file.record;
    record.packs = std::make_shared<PackHolds>(std::move(holds));
    // A pin with no manifest stays, for the day that its manifest is back.
    record.pinned = names.contains(PinName(record.summary));
    if (names.erase(DamageMarkName(record.summary)) > 0) record.damaged = true;
    RETURN_IF_ERROR(Insert(directory, recovered.runs[file.run_key], std::move(record)));
  }
  for (const std::string& name : names) {
    if (ClassifyName(name).first == NameKind::kDamageMark) recovered.tombstones[name] = {};
  }
  const PackHolds scratch = packs.HoldStartingWith(PackPrefixOf(kScratchSave));
  RETURN_IF_ERROR(packs.SetAsideUnheld());
  ASSIGN_OR_RETURN(recovered.aside_packs, HoldForManifestsSetAside(directory, packs));
  ASSIGN_OR_RETURN(const std::vector<std::string> now, directory.List(directory.path()));
  recovered.aside_ids = IdsSetAside({now.begin(), now.end()});
  return recovered;
}

}  // namespace ckptd::server
