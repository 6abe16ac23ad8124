#include "server/catalog/checkpoint_reader.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

constexpr size_t kCachedParts = 256;
// Readers go through the packs in order, so a full cache is simply emptied.
constexpr size_t kCachedFiles = 128;

v1::Shard AsEntry(const v1::Shard& shard) {
  v1::Shard entry;
  entry.set_name(shard.name());
  if (shard.has_rank()) entry.set_rank(shard.rank());
  entry.set_blob(shard.blob());
  entry.set_dtype(shard.dtype());
  *entry.mutable_shape() = shard.shape();
  return entry;
}

}  // namespace

CheckpointReader::CheckpointReader(Manifest manifest, PackStore& packs, ReadCache& cache,
                                   std::shared_ptr<const PackHolds> holds,
                                   std::shared_ptr<Parts> parts)
    : manifest_(std::move(manifest)),
      packs_(packs),
      cache_(cache),
      holds_(std::move(holds)),
      parts_(std::move(parts)) {
  for (const v1::PartRef& part : manifest_.root().parts()) {
    part_starts_.push_back(part_starts_.back() + part.shards());
  }
}

int CheckpointReader::PartOf(uint64_t number) const {
  return static_cast<int>(std::ranges::upper_bound(part_starts_, number) - part_starts_.begin()) -
         1;
}

absl::Status CheckpointReader::ReadParts(uint64_t cursor, v1::ReadManifestReply& reply) const {
  size_t size = 0;
  for (int part = PartOf(cursor); part < manifest_.root().parts_size(); ++part) {
    if (size >= kPageBytes) {
      reply.set_next(part_starts_[part]);
      break;
    }
    ASSIGN_OR_RETURN(*reply.add_parts(), manifest_.ReadPartBytes(part));
    size += reply.parts().rbegin()->size();
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ReadDigests(const v1::ReadManifestRequest& request,
                                           v1::ReadManifestReply& reply) {
  size_t size = 0;
  for (int at = 0; at < request.digests_of_size() && size < kPageBytes; ++at) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Shard> shard, ShardAt(request.digests_of(at)));
    if (ShardBytes(*shard) > kMaxPatchedShardBytes)
      return Error(Code::kInvalidArgument, NameOf(*shard), " has too many digests for a reply");
    ASSIGN_OR_RETURN(
        const std::vector<Digest> digests,
        manifest_.ReadShardDigests(shard->first_block(), ShardBytes(*shard), shard->digest()));
    reply.add_digests(std::string(AsBytes(digests)));
    size += (digests.size() + 1) * sizeof(Digest);
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ReadPage(const v1::ReadManifestRequest& request,
                                        v1::ReadManifestReply& reply) {
  if (!request.digests_of().empty()) return ReadDigests(request, reply);
  const auto& names = request.names();
  if (names.empty() && !request.entries_only()) return ReadParts(request.cursor(), reply);
  std::shared_ptr<const v1::Shard> previous;
  size_t size = 0;
  for (uint64_t number = request.cursor(); number < part_starts_.back();) {
    const int part = PartOf(number);
    const v1::PartRef& ref = manifest_.root().parts(part);
    const auto wanted = std::lower_bound(names.begin(), names.end(), ref.first_name());
    if (!names.empty() && (wanted == names.end() || *wanted > ref.last_name())) {
      number = part_starts_[part + 1];
      continue;
    }
    ASSIGN_OR_RETURN(std::shared_ptr<const v1::Shard> shard, ShardAt(number));
    const bool repeat = request.entries_only() && previous && SameEntry(*previous, *shard);
    if (!repeat && (names.empty() || std::binary_search(wanted, names.end(), shard->name()))) {
      if (size >= kPageBytes) {
        reply.set_next(number);
        break;
      }
      *reply.add_shards() = request.entries_only() ? AsEntry(*shard) : *shard;
      reply.add_numbers(number);
      size += reply.shards().rbegin()->ByteSizeLong();
    }
    previous = std::move(shard);
    ++number;
  }
  return absl::OkStatus();
}

absl::StatusOr<CheckpointReader::Cursor> CheckpointReader::CursorAt(uint64_t number) {
  if (number >= part_starts_.back()) {
    return Error(Code::kInvalidArgument, "the checkpoint has no shard ", number);
  }
  const int index = PartOf(number);
  absl::ReleasableMutexLock finding(&parts_->mutex);
  auto& cached = parts_->by_index;
  if (!cached.contains(index)) {
    // Shards are read in the order they were saved in, which may be any, so any part may go.
    if (cached.size() == kCachedParts)
      cached.erase(std::next(cached.begin(), number % kCachedParts));
    cached[index] = std::make_shared<Parts::One>();
  }
  const std::shared_ptr<Parts::One> one = cached[index];
  finding.Release();
  const absl::MutexLock parsing(&one->mutex);
  if (one->part == nullptr) {
    ASSIGN_OR_RETURN(one->part, manifest_.ReadPart(index));
  }
  return Cursor{one->part, part_starts_[index]};
}

absl::StatusOr<const v1::Shard*> CheckpointReader::ShardAt(uint64_t number, Cursor& cursor) {
  const auto layer = static_cast<int>(number >> kShardNumberBits);
  number -= LayerNumber(0, layer);
  if (cursor.part == nullptr ||
      std::cmp_greater_equal(number - cursor.first, cursor.part->shards_size())) {
    ASSIGN_OR_RETURN(cursor, CursorAt(number));
  }
  const v1::Shard& shard = cursor.part->shards(static_cast<int>(number - cursor.first));
  if (layer < LayerCount(shard)) return &LayerOf(shard, layer);
  return Error(Code::kInvalidArgument, NameOf(shard), " has no difference ", layer);
}

absl::StatusOr<std::shared_ptr<const v1::Shard>> CheckpointReader::ShardAt(uint64_t number) {
  Cursor cursor;
  ASSIGN_OR_RETURN(const v1::Shard* const shard, ShardAt(number, cursor));
  return std::shared_ptr<const v1::Shard>(cursor.part, shard);
}

absl::StatusOr<std::shared_ptr<File>> CheckpointReader::OpenPack(uint32_t index,
                                                                 std::optional<Range> shared) {
  if (index >= holds_->size()) return Error(Code::kDataLoss, "the manifest lists no pack ", index);
  if (IsElsewhere(index)) return absl::DataLossError("this node has no copy of the pack");
  if (is_back_ && !is_back_(index))
    return absl::UnavailableError("the pack has not been brought back from the archive");
  const Id& pack = (*holds_)[index]->id;
  const std::pair key(index,
                      shared ? cache_.Admit(cache_state_, pack, *shared) : Disk::Mode::kDirect);
  const absl::MutexLock lock(&mutex_);
  if (!files_.contains(key)) {
    ASSIGN_OR_RETURN(std::shared_ptr<File> file, packs_.Open(pack, key.second));
    if (files_.size() == kCachedFiles) files_.clear();
    files_[key] = std::move(file);
  }
  return files_[key];
}

std::shared_ptr<BlockCache> CheckpointReader::SharedBlocks() {
  const absl::MutexLock lock(&mutex_);
  if (parts_.use_count() == 1) return blocks_ = nullptr;
  return blocks_ != nullptr ? blocks_ : blocks_ = cache_.Blocks();
}

absl::Status CheckpointReader::Explain(uint32_t index, const absl::Status& failure) {
  if (index >= holds_->size() || IsElsewhere(index)) return failure;
  absl::Status explained = packs_.Explain(PackId(index), failure);
  const absl::MutexLock lock(&mutex_);
  if (absl::IsUnavailable(explained)) files_.clear();  // The disk may be mounted anew.
  return explained;
}

void CheckpointReader::Suspect(uint32_t index) {
  if (index < holds_->size() && !IsElsewhere(index)) packs_.Suspect(*(*holds_)[index]);
}

}  // namespace ckptd::server
