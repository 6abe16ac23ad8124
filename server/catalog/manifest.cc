#include "server/catalog/manifest.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/layout/chains.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {
namespace {

constexpr std::array<char, 8> kMagic = {'c', 'k', 'p', 't', 'd', 'M', 'A', 'N'};
constexpr char kHash[] = "xxh3-128";
constexpr size_t kPartBytes = 256 * kKiB;

// Every format version ends with this, so that an older ckptd can tell newer from damaged.
struct Footer {
  uint64_t root_length = 0;
  Digest root_digest;
  std::array<char, 8> magic = kMagic;
};
static_assert(sizeof(Footer) == 32);

absl::Status CheckReadable(const v1::Root& root) {
  std::string lacking;
  if (root.format_version() > kFormatVersion) {
    lacking = absl::StrCat("format version ", root.format_version());
  } else if (!root.required_features().empty()) {
    lacking = absl::StrCat("the feature ", Quote(root.required_features(0)));
  } else if (root.hash() != kHash || root.block_bytes() != kBlockBytes) {
    lacking = absl::StrCat("the hash ", Quote(root.hash()), " over ", root.block_bytes(), " bytes");
  } else {
    return absl::OkStatus();
  }
  return Error(Code::kUnimplemented, "it needs ", lacking, "; use a newer ckptd");
}

// A digest shows only that the root is as it was written. What it says is believed within bounds.
bool IsSound(const v1::Root& root, uint64_t root_offset) {
  const auto within = [](uint64_t offset, uint64_t length, uint64_t end) {
    return offset <= end && length <= end - offset;
  };
  for (const v1::PartRef& part : root.parts()) {
    if (!within(part.offset(), part.length(), root_offset) || part.length() > kMaxReplyBytes / 2 ||
        part.shards() == 0 || part.shards() > part.length()) {
      return false;
    }
  }
  for (const v1::PackRef& pack : root.packs()) {
    uint64_t end = 0;
    for (const v1::PackRef::Gap& gap : pack.unused()) {
      if (gap.begin() < end || gap.end() <= gap.begin()) return false;
      end = gap.end();
    }
    if (!Id::FromBytes(pack.id()) || end > pack.length() || pack.length() > kMaxTensorBytes) {
      return false;
    }
  }
  return root.blocks() <= root_offset &&
         within(root.digests_offset(), root.blocks() * sizeof(Digest), root_offset) &&
         root.keep_last() >= 0 && root.summary().step() >= 0 &&
         Id::FromBytes(root.summary().id()) && CheckRunName(root.summary().run()).ok();
}

absl::Status Damaged(const v1::PartRef& ref) {
  return Error(Code::kDataLoss, "the manifest is damaged where it describes ",
               Quote(ref.first_name()), " to ", Quote(ref.last_name()));
}

struct EncodedPart {
  v1::PartRef ref;  // Without its offset.
  std::string bytes;
};

std::vector<EncodedPart> EncodeParts(const ManifestContent& content, size_t number, size_t end) {
  std::vector<EncodedPart> parts;
  v1::Part one;  // Messages that follow one another are read as one.
  v1::Shard& shard = *one.add_shards();
  while (number < end) {
    auto& [ref, bytes] = parts.emplace_back();
    for (; number < end && bytes.size() < kPartBytes; ++number) {
      shard.Clear();
      content.describe(number, shard);
      if (bytes.empty()) ref.set_first_name(shard.name());
      ref.set_shards(ref.shards() + 1);
      one.AppendToString(&bytes);
    }
    ref.set_last_name(shard.name());
    ref.set_length(bytes.size());
    ref.set_digest(AsBytes(Hash(bytes)));
  }
  return parts;
}

std::string EncodeTail(v1::Root& root) {
  root.set_format_version(kFormatVersion);
  root.set_hash(kHash);
  root.set_block_bytes(kBlockBytes);
  std::string tail = root.SerializeAsString();
  const Footer footer{.root_length = tail.size(), .root_digest = Hash(tail)};
  return tail.append(reinterpret_cast<const char*>(&footer), sizeof(footer));
}

}  // namespace

Ranges UnusedOf(const v1::PackRef& ref) {
  Ranges unused;
  for (const v1::PackRef::Gap& gap : ref.unused()) unused.push_back({gap.begin(), gap.end()});
  return unused;
}

PackHold HoldFor(const v1::PackRef& ref, PackStore& packs) {
  return packs.Hold(Id::FromBytes(ref.id()).value_or(Id()), UnusedOf(ref));
}

absl::Status WriteManifest(File& file, ManifestContent content) {
  uint64_t end = 0;
  const auto append = [&](absl::string_view bytes) {
    end += bytes.size();
    return WriteString(file, end - bytes.size(), bytes);
  };
  RETURN_IF_ERROR(append({kMagic.data(), kMagic.size()}));

  v1::Root& root = content.root;
  constexpr size_t kEach = 2 * kTensorsAtOnce;
  std::vector<std::vector<EncodedPart>> runs(content.shards / kEach + 1);
  RETURN_IF_ERROR(InParallel(content.shards, kEach, [&](size_t first, size_t beyond) {
    runs[first / kEach] = EncodeParts(content, first, beyond);
    return absl::OkStatus();
  }));
  for (std::vector<EncodedPart>& run : runs) {
    for (EncodedPart& part : run) {
      part.ref.set_offset(end);
      *root.add_parts() = std::move(part.ref);
      RETURN_IF_ERROR(append(part.bytes));
    }
  }
  root.set_digests_offset(end);
  root.set_blocks(content.digests.size());
  RETURN_IF_ERROR(append(AsBytes(content.digests)));

  return append(EncodeTail(root));
}

std::string EncodeEntry(v1::Root root) {
  root.clear_parts();
  root.clear_blocks();
  root.set_digests_offset(kMagic.size());
  return std::string(kMagic.data(), kMagic.size()) + EncodeTail(root);
}

absl::StatusOr<Manifest> Manifest::Open(std::shared_ptr<File> file, Copies copies) {
  Manifest manifest;
  {
    const absl::MutexLock lock(&manifest.source_->mutex);
    manifest.source_->file = std::move(file);
  }
  manifest.source_->copies = std::move(copies);
  RETURN_IF_ERROR(manifest.FromAny([&](File& copy) { return manifest.ReadRoot(copy); }));
  return manifest;
}

absl::Status Manifest::FromAny(const std::function<absl::Status(File& file)>& read) const {
  std::shared_ptr<File> first;
  {
    const absl::MutexLock lock(&source_->mutex);
    first = source_->file;
  }
  absl::Status status = read(*first);
  if (status.ok() || !source_->copies.list) return status;
  std::vector<std::shared_ptr<File>> wrong;
  if (!absl::IsUnavailable(status)) wrong.push_back(first);
  for (const std::shared_ptr<File>& copy : source_->copies.list()) {
    if (copy == first) continue;
    const absl::Status other = read(*copy);
    if (other.ok()) {
      for (const std::shared_ptr<File>& one : wrong) source_->copies.mark_suspect(*one);
      const absl::MutexLock lock(&source_->mutex);
      source_->file = copy;
      return absl::OkStatus();
    }
    if (!absl::IsUnavailable(other)) wrong.push_back(copy);
    if (!absl::IsUnavailable(status)) status = other;  // The copy that is away may be right.
  }
  return status;
}

absl::Status Manifest::ReadRoot(File& file) {
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  if (size < kMagic.size() + sizeof(Footer)) return absl::DataLossError("it is cut short");
  const uint64_t root_end = size - sizeof(Footer);
  Footer footer;
  RETURN_IF_ERROR(file.Read(root_end, std::as_writable_bytes(std::span(&footer, 1))));
  if (footer.magic != kMagic || footer.root_length > std::min(root_end, kGiB)) {
    return absl::DataLossError("it does not end as a manifest does");
  }
  ASSIGN_OR_RETURN(const std::string bytes,
                   ReadString(file, root_end - footer.root_length, footer.root_length));
  if (Hash(bytes) != footer.root_digest || !root_.ParseFromString(bytes)) {
    return absl::DataLossError("its root does not match its digest");
  }
  RETURN_IF_ERROR(CheckReadable(root_));
  if (!IsSound(root_, root_end - footer.root_length)) {
    return absl::DataLossError("its root has a field that is out of range");
  }
  file_bytes_ = size;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Manifest::ReadPartBytes(int index) const {
  const v1::PartRef& ref = root_.parts(index);
  std::string bytes;
  RETURN_IF_ERROR(FromAny([&](File& file) {
    ASSIGN_OR_RETURN(bytes, ReadString(file, ref.offset(), ref.length()));
    return AsBytes(Hash(bytes)) == ref.digest() ? absl::OkStatus() : Damaged(ref);
  }));
  return bytes;
}

absl::StatusOr<std::shared_ptr<const v1::Part>> Manifest::ReadPart(int index) const {
  ASSIGN_OR_RETURN(const std::string bytes, ReadPartBytes(index));
  const auto arena = std::make_shared<google::protobuf::Arena>();
  auto* part = google::protobuf::Arena::CreateMessage<v1::Part>(arena.get());
  if (!part->ParseFromString(bytes) ||
      std::cmp_not_equal(part->shards_size(), root_.parts(index).shards()) ||
      !std::ranges::all_of(part->shards(),
                           [](const v1::Shard& one) { return CheckExtents(one).ok(); })) {
    return Damaged(root_.parts(index));
  }
  return std::shared_ptr<const v1::Part>(arena, part);
}

absl::Status Manifest::ReadDigests(File& file, uint64_t first, std::span<Digest> digests) const {
  if (first > root_.blocks() || digests.size() > root_.blocks() - first) {
    return absl::DataLossError("the manifest lacks some of its digests");
  }
  return file.Read(root_.digests_offset() + first * sizeof(Digest),
                   std::as_writable_bytes(digests));
}

absl::StatusOr<std::vector<Digest>> Manifest::ReadDigests(uint64_t first, uint64_t count) const {
  std::vector<Digest> digests(std::min(count, root_.blocks() + 1));
  RETURN_IF_ERROR(FromAny([&](File& file) { return ReadDigests(file, first, digests); }));
  return digests;
}

absl::StatusOr<std::vector<Digest>> Manifest::ReadShardDigests(uint64_t first, uint64_t bytes,
                                                               const std::string& digest) const {
  std::vector<Digest> digests(std::min(BlockCount(bytes), root_.blocks() + 1));
  RETURN_IF_ERROR(FromAny([&](File& file) {
    RETURN_IF_ERROR(ReadDigests(file, first, digests));
    if (AsBytes(ShardDigest(digests)) == digest) return absl::OkStatus();
    return absl::DataLossError("its digests in the manifest are wrong");
  }));
  return digests;
}

absl::Status Manifest::CheckDigests(uint64_t first, std::span<const Digest> found) const {
  std::vector<Digest> stored(found.size());
  absl::Status mismatch;
  const absl::Status status = FromAny([&](File& file) {
    RETURN_IF_ERROR(ReadDigests(file, first, stored));
    if (DigestsMatch(found, AsBytes(stored))) return absl::OkStatus();
    return mismatch =
               absl::DataLossError("the bytes on the server's disk do not match their digests");
  });
  // A pack is far larger than its digests, so it takes the blame while another copy is away.
  return status.ok() || mismatch.ok() ? status : mismatch;
}

absl::Status Manifest::Check() const {
  for (int index = 0; index < root_.parts_size(); ++index) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Part> part, ReadPart(index));
    for (const v1::Shard& shard : part->shards()) {
      for (int at = 0; at < LayerCount(shard); ++at) {
        const v1::Shard& layer = LayerOf(shard, at);
        RETURN_IF_ERROR(
            ReadShardDigests(layer.first_block(), ShardBytes(layer), layer.digest()).status());
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Manifest::CopyTo(
    const std::function<absl::Status(uint64_t offset, std::span<const std::byte>)>& write) const {
  absl::Status written;
  RETURN_IF_ERROR(FromAny([&](File& file) {
    ASSIGN_OR_RETURN(const Manifest alone, Open({std::shared_ptr<File>(), &file}));
    RETURN_IF_ERROR(alone.Check());
    std::vector<std::byte> buffer(std::min(kSlotBytes, alone.file_bytes()));
    for (uint64_t at = 0; at < alone.file_bytes() && written.ok(); at += buffer.size()) {
      const auto bytes = std::span(buffer).first(std::min(buffer.size(), alone.file_bytes() - at));
      written = file.Read(at, bytes);
      if (written.ok()) written = write(at, bytes);
    }
    return absl::OkStatus();
  }));
  return written;
}

}  // namespace ckptd::server
