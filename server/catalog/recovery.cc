#include "server/catalog/recovery.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/id.h"
#include "common/log.h"
#include "common/text.h"
#include "server/catalog/manifest.h"
#include "server/store/pack_ids.h"

namespace ckptd::server {
namespace {

struct ManifestFile {
  std::string run_key;
  Record record;  // Without holds.
  v1::Root root;  // Empty if it is damaged.
  uint64_t bytes = 0;
};

absl::StatusOr<Manifest> OpenAt(Disk& disk, const std::string& path) {
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, disk.Open(path, Disk::Mode::kBuffered));
  return Manifest::Open(std::move(file));
}

absl::StatusOr<ManifestFile> ReadManifestFile(Disk& disk, const std::string& directory,
                                              const std::string& name) {
  const std::string path = absl::StrCat(directory, "/", name);
  const std::vector<std::string> fields = absl::StrSplit(name, '-');
  const std::optional<Id> id = ClassifyName(name).second;
  int64_t step = 0;
  if (fields.size() != 3 || !id || !absl::SimpleAtoi(fields[1], &step)) {
    return Error(Code::kDataLoss, Printable(path),
                 " is not named as a manifest is; give it back its name, or move it away");
  }
  absl::StatusOr<Manifest> manifest = OpenAt(disk, path);
  if (manifest.ok() && ManifestName(manifest->root().summary()) != name) {
    manifest =
        Error(Code::kDataLoss, "it should be named ", ManifestName(manifest->root().summary()));
  }
  const absl::Status failure = Annotate(manifest.status(), path);
  if (absl::IsUnimplemented(failure) || absl::IsUnavailable(failure)) return failure;

  ManifestFile file{.run_key = fields[0], .record = {.file = name}};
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
                             Packs& packs) {
  std::set<std::string> ids;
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

absl::StatusOr<PackHolds> HoldWhatItUses(ManifestFile& file, Packs& packs) {
  PackHolds holds;
  for (const v1::PackRef& pack : file.root.packs()) {
    RETURN_IF_ERROR(packs.TakeBack(Id::FromBytes(pack.id()).value_or(Id())));
    holds.push_back(HoldFor(pack, packs));
  }
  AccountFor(file.root, packs);
  file.record.space = std::make_shared<Charge>(packs.SpaceFor(file.root.summary().run()));
  file.record.space->Set(file.bytes);
  return holds;
}

// An overwrite that was cut short leaves two manifests of a step, and their generations tell which
// is the newer. If they do not, one is set aside. A damaged one may be the newer, so it stays.
absl::Status Insert(Disk& disk, const std::string& directory, Steps& steps, Record record) {
  const auto [at, added] = steps.try_emplace(record.summary.step(), record);
  if (added) return absl::OkStatus();
  Record& kept = at->second;
  const auto rank = [](const Record& one) {
    return std::tuple(!one.damage.empty(), one.generation, one.summary.created_unix_ms());
  };
  if (rank(record) > rank(kept)) {
    std::swap(kept, record);
    kept.replaced = std::move(record.replaced);
  }
  if (kept.damage.empty() && kept.generation > record.generation && !record.pinned) {
    kept.replaced.push_back(std::move(record));
    return absl::OkStatus();
  }
  const std::string path = absl::StrCat(directory, "/", record.file);
  Log(Level::kWarning, kept.file, " is of the same step as ", path, ", which is set aside as ",
      path, ".aside");
  return disk.Rename(path, path + ".aside");
}

absl::StatusOr<PackHolds> HoldGarbageOf(Disk& disk, const std::string& path, NameKind kind,
                                        const Id& id, Packs& packs) {
  if (kind == NameKind::kTombstone) {
    const absl::StatusOr<Manifest> manifest = OpenAt(disk, path);
    if (absl::IsUnavailable(manifest.status())) return manifest.status();
    if (manifest.ok()) {
      PackHolds holds;
      for (const v1::PackRef& pack : manifest->root().packs())
        holds.push_back(HoldFor(pack, packs));
      return holds;
    }
  }
  return packs.HoldStartingWith(PackPrefixOf(id));
}

}  // namespace

absl::StatusOr<Recovered> Recover(Disk& disk, const std::string& directory, Packs& packs) {
  ASSIGN_OR_RETURN(const std::vector<std::string> listed, disk.List(directory));
  std::set<std::string> names(listed.begin(), listed.end());
  std::vector<ManifestFile> files;
  for (const std::string& name : names) {
    if (ClassifyName(name).first != NameKind::kManifest) continue;
    ASSIGN_OR_RETURN(files.emplace_back(), ReadManifestFile(disk, directory, name));
  }

  // The sound ones first, since they may take packs back.
  std::ranges::stable_partition(files, [](const auto& file) { return file.record.damage.empty(); });
  Recovered recovered;
  for (ManifestFile& file : files) {
    ASSIGN_OR_RETURN(PackHolds holds, file.record.damage.empty()
                                          ? HoldWhatItUses(file, packs)
                                          : HoldWhatItMightUse(file, files, packs));
    Record record = file.record;
    record.packs = std::make_shared<PackHolds>(std::move(holds));
    // A pin with no manifest stays, for the day that its manifest is back.
    record.pinned = names.contains(PinName(record.summary));
    if (names.erase(DamageMarkName(record.summary)) > 0) record.damaged = true;
    RETURN_IF_ERROR(Insert(disk, directory, recovered.runs[file.run_key], std::move(record)));
  }
  for (const std::string& name : names) {
    const auto [kind, id] = ClassifyName(name);
    if (kind == NameKind::kDamageMark) recovered.tombstones[name] = {};
    if (!id || (kind != NameKind::kTemporary && kind != NameKind::kTombstone)) continue;
    ASSIGN_OR_RETURN(recovered.tombstones[name],
                     HoldGarbageOf(disk, absl::StrCat(directory, "/", name), kind, *id, packs));
  }
  const PackHolds scratch = packs.HoldStartingWith(PackPrefixOf(kScratchSave));
  RETURN_IF_ERROR(packs.SetAsideUnheld());
  return recovered;
}

}  // namespace ckptd::server
