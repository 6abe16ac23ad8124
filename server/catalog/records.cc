#include "server/catalog/records.h"

#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/id.h"

namespace ckptd::server {

// Rights are checked on the name, so nobody must be able to craft one with another's key.
std::string RunKey(absl::string_view run) {
  std::string hash(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(run.data()), run.size(),
         reinterpret_cast<uint8_t*>(hash.data()));
  return absl::BytesToHexString(hash.substr(0, 16));
}

std::string NameStem(const v1::Summary& summary) {
  return absl::StrCat(RunKey(summary.run()), "-", summary.step(), "-",
                      absl::BytesToHexString(summary.id()));
}

std::string ManifestName(const v1::Summary& summary) { return NameStem(summary) + kManifestSuffix; }

std::string EntryName(const v1::Summary& summary) { return NameStem(summary) + kEntrySuffix; }

std::string PinName(const v1::Summary& summary) {
  return absl::BytesToHexString(summary.id()) + kPinSuffix;
}

std::string DamageMarkName(const v1::Summary& summary) {
  return absl::BytesToHexString(summary.id()) + kDamageMarkSuffix;
}

std::string TombstoneName(const v1::Summary& summary) {
  return absl::BytesToHexString(summary.id()) + kTombstoneSuffix;
}

std::pair<NameKind, std::optional<Id>> ClassifyName(absl::string_view name) {
  NameKind kind = NameKind::kOther;
  if (absl::ConsumeSuffix(&name, kManifestSuffix)) {
    kind = NameKind::kManifest;
  } else if (absl::ConsumeSuffix(&name, kEntrySuffix)) {
    kind = NameKind::kEntry;
  } else if (absl::ConsumeSuffix(&name, kPinSuffix)) {
    kind = NameKind::kPin;
  } else if (absl::ConsumeSuffix(&name, kTemporarySuffix)) {
    kind = NameKind::kTemporary;
  } else if (absl::ConsumeSuffix(&name, kDamageMarkSuffix)) {
    kind = NameKind::kDamageMark;
  } else if (absl::ConsumeSuffix(&name, kTombstoneSuffix)) {
    kind = NameKind::kTombstone;
  }
  return {kind, Id::FromHex(name.substr(name.rfind('-') + 1))};
}

absl::StatusOr<std::shared_ptr<File>> ScratchFileIn(ManifestDirectory& directory) {
  const std::string path = directory.PathOf(Id::Random().Hex() + kTemporarySuffix);
  ASSIGN_OR_RETURN(std::shared_ptr<File> file, directory.Create(path, Disk::Mode::kBuffered));
  RETURN_IF_ERROR(directory.Remove(path));
  return file;
}

void AccountFor(const v1::Root& root, PackStore& packs) {
  for (const v1::PackRef& pack : root.packs()) {
    packs.Account(*Id::FromBytes(pack.id()), pack.length(), root.summary().run());
  }
}

}  // namespace ckptd::server
