#include "server/catalog/recovery.h"

#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/id.h"
#include "common/text.h"
#include "server/catalog/manifest.h"

namespace ckptd::server {
namespace {

absl::Status Load(Disk& disk, const std::string& path, Packs& packs, Record& record) {
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, disk.Open(path, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Open(std::move(file)));
  const v1::Root& root = manifest.root();
  if (ManifestName(root.summary()) != record.file) {
    return Error(Code::kDataLoss, "it should be named ", ManifestName(root.summary()));
  }
  auto holds = std::make_shared<PackHolds>();
  for (const v1::PackRef& pack : root.packs()) {
    holds->push_back(HoldFor(pack, packs));
  }
  AccountFor(root, packs);
  record.space = std::make_shared<Charge>(packs.SpaceFor(root.summary().run()));
  record.space->Set(manifest.file_bytes());
  record.summary = root.summary();
  record.generation = root.generation();
  record.keep_last = root.keep_last();
  record.packs = std::move(holds);
  return absl::OkStatus();
}

// An overwrite that was cut short leaves two manifests of a step. A damaged one may be the newer.
void Insert(Steps& steps, Record record) {
  const auto [at, added] = steps.try_emplace(record.summary.step(), record);
  if (added) return;
  Record& kept = at->second;
  if (kept.damage.empty() && (!record.damage.empty() || record.generation > kept.generation)) {
    std::swap(kept, record);
    kept.replaced_files = std::move(record.replaced_files);
  }
  kept.replaced_files.push_back(record.file);
}

}  // namespace

absl::StatusOr<Recovered> ReadRecords(Disk& disk, const std::string& directory, Packs& packs) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(directory));
  Recovered recovered;
  std::set<std::string> pins;
  for (const std::string& name : names) {
    if (absl::EndsWith(name, kPinSuffix)) pins.insert(name);
    if (absl::EndsWith(name, kTemporarySuffix)) recovered.leftovers.push_back(name);
  }
  for (const std::string& name : names) {
    absl::string_view stem = name;
    if (!absl::ConsumeSuffix(&stem, kManifestSuffix)) continue;
    const std::string path = absl::StrCat(directory, "/", name);
    const std::vector<std::string> fields = absl::StrSplit(stem, '-');
    const std::optional<Id> id = Id::FromHex(fields.back());
    int64_t step = 0;
    if (fields.size() != 3 || !id || !absl::SimpleAtoi(fields[1], &step)) {
      return Error(Code::kDataLoss, Printable(path),
                   " is not named as a manifest is; give it back its name, or move it away");
    }

    Record record{.file = name};
    absl::Status loaded = Annotate(Load(disk, path, packs, record), path);
    if (absl::IsUnimplemented(loaded) || absl::IsUnavailable(loaded)) return loaded;
    if (!loaded.ok()) {
      record.summary.set_step(step);
      record.summary.set_id(id->Bytes());
      record.damage = std::string(loaded.message());
      record.packs = std::make_shared<PackHolds>(packs.HoldAll());
    }
    record.pinned = pins.erase(PinName(record.summary)) > 0;
    Insert(recovered.runs[fields[0]], std::move(record));
  }
  recovered.leftovers.insert(recovered.leftovers.end(), pins.begin(), pins.end());
  return recovered;
}

}  // namespace ckptd::server
