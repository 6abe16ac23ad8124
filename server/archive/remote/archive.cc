#include "server/archive/remote/archive.h"

#include <sched.h>

#include <algorithm>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "common/parallel.h"
#include "common/text.h"
#include "server/store/disk/json_file.h"
#include "server/store/packs/pack_names.h"

namespace ckptd::server {
namespace {

// One stream from a bucket is slow, so a pack comes in several.
constexpr uint64_t kStreamBytes = 256 * kMiB;
// Less than this holds no save up, and is not to wait for an idle processor.
constexpr uint64_t kLittleToSend = 64 * kMiB;

// For the calling thread, and the threads and programs that it starts.
void GiveWayToSaves() {
  const sched_param none{};
  sched_setscheduler(0, SCHED_IDLE, &none);
}

}  // namespace

std::string ArchivedManifestPath(const v1::Summary& summary) {
  return kArchivedManifests + ManifestName(summary);
}

std::string ArchivedPackPath(absl::string_view id) {
  return absl::StrCat("packs/", absl::BytesToHexString(id), kPackSuffix);
}

absl::StatusOr<std::optional<v1::ArchiveOwner>> Archive::ReadOwner() {
  ASSIGN_OR_RETURN(const std::string text, rclone_->Read(kOwnerFile));
  if (text.empty()) {
    ASSIGN_OR_RETURN(const Rclone::Sizes listed, rclone_->ListOne(kOwnerFile));
    if (listed.empty()) return std::nullopt;
    if (listed.begin()->second > 0)
      return Error(Code::kUnavailable, "the archive ", name(), " did not send ", kOwnerFile);
  }
  v1::ArchiveOwner owner;
  return FromJson(text, owner) ? owner : v1::ArchiveOwner();
}

absl::Status Archive::CheckNoneWasMeant() {
  ASSIGN_OR_RETURN(const bool undecryptable, rclone_->HasUndecryptableNames());
  if (undecryptable) {
    return Error(Code::kFailedPrecondition, "the password of ", name(),
                 " cannot decrypt the names there; correct it, or give the crypt remote an empty "
                 "place");
  }
  ASSIGN_OR_RETURN(const Rclone::Sizes files, rclone_->ListAll());
  for (const auto& [path, size] : files) {
    absl::string_view folder = path;
    if (!absl::ConsumeSuffix(&folder, absl::StrCat("/", kOwnerFile))) continue;
    return Error(Code::kFailedPrecondition, name(), " is no archive, but its folder ",
                 Quote(folder), " is one; give --archive that, or an empty path");
  }
  return absl::OkStatus();
}

absl::Status Archive::Try() {
  const std::string name = Id::Random().Hex() + ".probe";
  RETURN_IF_ERROR(rclone_->Write(name, name));
  const absl::StatusOr<std::string> read = rclone_->Read(name);
  RETURN_IF_ERROR(rclone_->DeleteOne(name));
  if (!read.ok() || *read == name) return read.status();
  return Error(Code::kUnavailable, "the archive ", rclone_->name(),
               " does not keep what is written");
}

void Archive::Expect(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  expected_ = id;
}

absl::Status Archive::WhyShort(const std::string& path, uint64_t length) {
  ASSIGN_OR_RETURN(const Rclone::Sizes listed, rclone_->ListOne(path));
  if (listed.contains(path) && listed.at(path) >= length)
    return Error(Code::kUnavailable, "the archive ", name(), " did not send all of ", path);
  ASSIGN_OR_RETURN(const std::optional<v1::ArchiveOwner> owner, ReadOwner());
  const absl::MutexLock lock(&mutex_);
  if (!owner || expected_.empty() || owner->archive() != expected_)
    return Error(Code::kUnavailable, name(), " is not the archive that has this checkpoint");
  return Error(Code::kDataLoss, "the archive ", name(),
               listed.empty() ? " has lost " : " has only a part of ", path);
}

absl::Status Archive::SendManifest(const Manifest& manifest, const CancelCheck& cancel_check) {
  const auto fill = [&](const Rclone::Put& put) {
    return manifest.CopyTo(
        [&](uint64_t /*offset*/, std::span<const std::byte> bytes) { return put(bytes); });
  };
  return rclone_->Write(ArchivedManifestPath(manifest.root().summary()), fill, cancel_check);
}

absl::Status Archive::SendPack(const PackContents& pack, PackStore& packs,
                               const CancelCheck& cancel_check) {
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, packs.Open(pack.id, Disk::Mode::kDirect));
  const auto fill = [&](const Rclone::Put& put) {
    return ScanPack(pack, {0, pack.length}, std::bind_front(&File::Read, file),
                    [&](uint64_t /*offset*/, std::span<std::byte> bytes) { return put(bytes); });
  };
  const absl::Status status = rclone_->Write(ArchivedPackPath(pack.id.Bytes()), fill, cancel_check);
  if (!absl::IsDataLoss(status)) return packs.Explain(pack.id, status);
  packs.Suspect(*packs.Hold(pack.id));
  return Annotate(status, packs.NameOf(pack.id));
}

absl::Status Archive::SendPacks(const Manifest& manifest, const PacksToSend& which,
                                PackStore& packs, const PackSent& sent,
                                const CancelCheck& cancel_check) {
  for (std::span<const uint32_t> left = which.packs; !left.empty();) {
    const std::span<const uint32_t> batch = left.first(std::min(left.size(), kPacksInABatch));
    left = left.subspan(batch.size());
    ASSIGN_OR_RETURN(const std::vector<PackContents> contents, ContentsOf(manifest, batch));
    uint64_t bytes = 0;
    for (const PackContents& pack : contents) bytes += pack.length;
    RETURN_IF_ERROR(SeveralAtOnce(batch.size(), kArchiveTransfers, [&](size_t at) {
      if (bytes > kLittleToSend) GiveWayToSaves();
      absl::Status status = absl::DataLossError("it is not there");
      if (which.if_wrong.contains(batch[at]))
        status = ReadPack(contents[at], [](auto&&...) { return absl::OkStatus(); }, cancel_check);
      if (absl::IsDataLoss(status)) status = SendPack(contents[at], packs, cancel_check);
      if (status.ok()) sent(batch[at]);
      return status;
    }));
  }
  return absl::OkStatus();
}

absl::StatusOr<Manifest> Archive::FetchManifest(const v1::Summary& summary,
                                                std::shared_ptr<File> file,
                                                const CancelCheck& cancel_check) {
  const std::string path = ArchivedManifestPath(summary);
  uint64_t size = 0;
  const auto take = [&](const Rclone::Get& get) {
    std::vector<std::byte> bytes(kMiB);
    for (size_t got = bytes.size(); got == bytes.size(); size += got) {
      ASSIGN_OR_RETURN(got, get(bytes));
      RETURN_IF_ERROR(file->Write(size, std::span(bytes).first(got)));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(rclone_->Read(path, {0, UINT64_MAX}, take, cancel_check));
  if (size == 0) return WhyShort(path, 1);
  absl::StatusOr<Manifest> manifest = Manifest::Open(std::move(file));
  absl::Status status = manifest.ok() ? manifest->Check() : manifest.status();
  if (status.ok() && ManifestName(manifest->root().summary()) != ManifestName(summary))
    status = absl::DataLossError("it is another checkpoint's");
  RETURN_IF_ERROR(Annotate(status, absl::StrCat(path, " in the archive ", name())));
  return manifest;
}

absl::Status Archive::ReadPack(const PackContents& pack, const PackStep& take,
                               const CancelCheck& cancel_check) {
  const std::string path = ArchivedPackPath(pack.id.Bytes());
  const size_t streams = RoundUp(pack.length, kStreamBytes) / kStreamBytes;
  absl::Status status = SeveralAtOnce(streams, kArchiveTransfers, [&](size_t stream) {
    const Range range{stream * kStreamBytes, std::min(pack.length, (stream + 1) * kStreamBytes)};
    const auto scan = [&](const Rclone::Get& get) {
      const auto read = [&](uint64_t /*offset*/, std::span<std::byte> bytes) {
        ASSIGN_OR_RETURN(const size_t got, get(bytes));
        return got == bytes.size() ? absl::OkStatus() : absl::OutOfRangeError("it is too short");
      };
      return ScanPack(pack, range, read, take);
    };
    return rclone_->Read(path, ScannedFor(pack, range), scan, cancel_check);
  });
  if (absl::IsOutOfRange(status)) return WhyShort(path, pack.length);
  if (!absl::IsDataLoss(status)) return status;
  return Error(Code::kDataLoss, path, " in the archive ", name(), " does not match its digests");
}

absl::StatusOr<PackHold> Archive::FetchPack(const PackContents& pack, PackStore& packs,
                                            const Fetched& fetched) {
  const auto fill = [&](File& file) {
    RETURN_IF_ERROR(file.Allocate(pack.length));
    const auto store = [&](uint64_t offset, std::span<std::byte> bytes) {
      RETURN_IF_ERROR(file.Write(offset, bytes));
      return fetched(bytes.size());
    };
    return ReadPack(pack, store, [&] { return fetched(0); });
  };
  absl::StatusOr<PackHold> hold;
  RETURN_IF_ERROR(packs.WithDiskRoom(
      [&] { return (hold = packs.Install(pack.id, pack.length, pack.length, fill)).status(); }));
  return hold;
}

}  // namespace ckptd::server
