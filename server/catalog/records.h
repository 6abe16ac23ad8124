// What stands for a checkpoint: its record in memory, and the names of its files.
#ifndef CKPTD_SERVER_CATALOG_RECORDS_H_
#define CKPTD_SERVER_CATALOG_RECORDS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "ckptd/manifest.pb.h"
#include "common/status.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/store/packs/pack_store.h"
#include "server/store/volumes/manifest_directory.h"

namespace ckptd::server {

// What the catalog keeps in memory of a checkpoint.
struct Record {
  v1::Summary summary;  // Of a damaged manifest, only the step and the id.
  uint64_t generation = 0;
  int64_t keep_last = 0;
  std::string file;
  // Older manifests of this step that are still there.
  std::vector<std::shared_ptr<const Record>> replaced;
  std::shared_ptr<const PackHolds> packs;        // Each reader shares this.
  std::weak_ptr<CheckpointReader::Parts> parts;  // And this.
  std::shared_ptr<Charge> space;                 // Of the manifest's file.
  bool pinned = false;
  bool suspect = false;     // In a cluster: one of its stripes has no good copy.
  bool damaged = false;     // Its manifest is unreadable, or bytes of its own have failed a check.
  std::string damage;       // Why its manifest is unreadable.
  bool keep_files = false;  // When it goes.
  bool archived = false;
  bool only_archived = false;  // `file` is then its entry, and `packs` what is being brought back.
  bool adopted = false;        // The store learned of it from the archive.
  bool on_disks = false;       // In a snapshot: evicting it would free bytes of this server's.
  bool leaving = false;        // Its removal is on its way to the disk.
  absl::Time retain_until = absl::InfinitePast();

  std::shared_ptr<CheckpointReader::Parts> ShareParts() {
    std::shared_ptr<CheckpointReader::Parts> shared = parts.lock();
    if (shared == nullptr) parts = shared = std::make_shared<CheckpointReader::Parts>();
    return shared;
  }
};

using Steps = std::map<int64_t, Record>;
using Runs = std::map<std::string, Steps>;  // By RunKey.

// Stands for a run in file names, which a run's own name may be too long for.
std::string RunKey(absl::string_view run);

// A manifest's name tells its run, step and id, so that a damaged one is still known to exist.
std::string NameStem(const v1::Summary& summary);
std::string ManifestName(const v1::Summary& summary);
// Of the file which says that the archive has it.
std::string EntryName(const v1::Summary& summary);
std::string PinName(const v1::Summary& summary);
std::string DamageMarkName(const v1::Summary& summary);
std::string TombstoneName(const v1::Summary& summary);

inline constexpr char kManifestSuffix[] = ".manifest";
inline constexpr char kEntrySuffix[] = ".archived";
inline constexpr char kPinSuffix[] = ".pin";
inline constexpr char kTemporarySuffix[] = ".tmp";
inline constexpr char kDamageMarkSuffix[] = ".damaged";
inline constexpr char kTombstoneSuffix[] = ".removed";
inline constexpr char kRewindSuffix[] = ".rewind";   // It lists the manifests that are to go.
inline constexpr char kSetAsideSuffix[] = ".aside";  // After a manifest's whole name.

enum class NameKind { kManifest, kEntry, kPin, kTemporary, kDamageMark, kTombstone, kOther };
// With the checkpoint's id, if the name has one.
std::pair<NameKind, std::optional<Id>> ClassifyName(absl::string_view name);

// A file with no name.
absl::StatusOr<std::shared_ptr<File>> ScratchFileIn(ManifestDirectory& directory);

// Counts the packs that the root names against the quotas of its run.
void AccountFor(const v1::Root& root, PackStore& packs);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_RECORDS_H_
