#include "server/catalog/pending_checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/digest.h"
#include "common/layout/box.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/catalog/pack_list.h"

namespace ckptd::server {
namespace {

// The memory that each takes, until the commit is over.
constexpr uint64_t kBytesPerDeclaration = 16;
constexpr uint64_t kBytesPerShard = 600;
constexpr uint64_t kBytesPerDimension = 48;
constexpr uint64_t kBytesPerContent = 400;
constexpr uint64_t kBytesPerBlock = 64;

absl::Status CheckAgree(const v1::Shard& a, int32_t rank_a, const v1::Shard& b, int32_t rank_b) {
  if (a.name() != b.name()) return absl::OkStatus();
  if (a.has_rank() != b.has_rank()) {
    return Error(Code::kFailedPrecondition, Quote(a.name()), " is per-rank on rank ",
                 a.has_rank() ? rank_a : rank_b, " and shared on rank ",
                 a.has_rank() ? rank_b : rank_a);
  }
  if (RankOf(a) != RankOf(b) || SameType(a, b) || (a.blob() && b.blob())) return absl::OkStatus();
  return Error(Code::kFailedPrecondition, NameOf(a), " is ", TypeOf(a), " on rank ", rank_a,
               " and ", TypeOf(b), " on rank ", rank_b);
}

}  // namespace

absl::Status PendingCheckpoint::Declare(int32_t rank, int32_t ranks,
                                        const v1::DeclareRequest& request,
                                        v1::DeclareReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (closed_) return Closed();
  RETURN_IF_ERROR(refusal_);
  if (find_previous_) previous_ = std::exchange(find_previous_, nullptr)();
  if (!request.shards().empty()) ++activity_;
  RETURN_IF_ERROR(memory_.Add(request.shards_size() * kBytesPerDeclaration));
  for (int at = 0; at < request.shards_size(); ++at) {
    const uint32_t index = counts_[rank]++;
    const bool may_differ =
        std::ranges::binary_search(request.may_differ(), static_cast<uint32_t>(at));
    const absl::StatusOr<bool> differs = Add(request.shards(at), {rank, index}, ranks, may_differ);
    if (!differs.ok()) return refusal_ = differs.status();
    if (*differs) reply.add_differing(index);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> PendingCheckpoint::Add(const v1::Shard& shard, Senders::Holder holder,
                                            int32_t ranks, bool may_differ) {
  const int32_t rank = holder.rank;
  RETURN_IF_ERROR(CheckShard(shard));
  const bool foreign = shard.has_rank() && (shard.rank() < rank || shard.rank() - rank >= ranks);
  if (shard.digest().size() != sizeof(Digest) || foreign) {
    return Error(Code::kInvalidArgument, "rank ", rank, " declared ", NameOf(shard), " wrongly");
  }
  Box box = shard.blob() ? Box() : BoxOf(shard);  // Blobs of any length are copies of each other.
  const auto keep = [&]() -> absl::StatusOr<v1::Shard*> {
    mutex_.AssertHeld();
    RETURN_IF_ERROR(memory_.Add(kBytesPerShard + shard.name().size() +
                                shard.shape_size() * kBytesPerDimension));
    v1::Shard* kept = google::protobuf::Arena::CreateMessage<v1::Shard>(arena_.get());
    *kept = shard;
    kept->clear_extents();
    if (!shard.GetReflection()->GetUnknownFields(shard).empty()) kept->DiscardUnknownFields();
    return kept;
  };
  Shards::key_type key(shard.name(), RankOf(shard), std::move(box.offset), std::move(box.size));
  auto at = shards_.lower_bound(key);
  const bool added = at == shards_.end() || at->first != key;
  if (added) {
    ASSIGN_OR_RETURN(v1::Shard* const kept, keep());
    std::get<absl::string_view>(key) = kept->name();
    at = shards_.emplace_hint(at, std::move(key), Declared{kept, rank, may_differ});
  }
  Declared& declared = at->second;
  // Shards of one name are neighbours, and those already there agree with each other.
  for (const auto other : {at == shards_.begin() ? at : std::prev(at), at, std::next(at)}) {
    if (other == shards_.end()) continue;
    RETURN_IF_ERROR(CheckAgree(*other->second.shard, other->second.rank, shard, rank));
  }
  const bool differs = declared.shard->digest() != shard.digest();
  if (differs && !(may_differ && declared.may_differ)) {
    return Error(Code::kFailedPrecondition, NameOf(shard), " differs between rank ", declared.rank,
                 " and rank ", rank, "; mark it as per-rank if it should");
  }
  if (differs && rank >= declared.rank) return true;

  const uint64_t bytes = ShardBytes(shard);
  if (differs) {
    ASSIGN_OR_RETURN(declared.shard, keep());
    --contents_[declared.content].uses;
  }
  if (added || differs) {
    ASSIGN_OR_RETURN(declared.content, ContentOf(*declared.shard));
    ++contents_[declared.content].uses;
  }
  declared.rank = std::min(declared.rank, rank);
  declared.may_differ = declared.may_differ && may_differ;
  if (bytes > 0 && !contents_[declared.content].inherited) {
    const bool unchanged = previous_ != nullptr && previous_->Has(shard.digest());
    senders_.Offer(declared.content, bytes, holder, unchanged);
  }
  return differs;
}

absl::StatusOr<size_t> PendingCheckpoint::ContentOf(v1::Shard& shard) {
  const uint64_t bytes = ShardBytes(shard);
  const auto [at, fresh] = by_digest_.try_emplace({shard.digest(), bytes}, contents_.size());
  if (fresh) {
    contents_.push_back({&shard, bytes});
    RETURN_IF_ERROR(memory_.Add(kBytesPerContent + BlockCount(bytes) * kBytesPerBlock));
    if (previous_ != nullptr) contents_.back().inherited = previous_->Find(shard.digest(), bytes);
  }
  return at->second;
}

void PendingCheckpoint::Assign(int32_t rank, v1::DeclareReply& reply) {
  const absl::MutexLock lock(&mutex_);
  owed_ += senders_.Assign([this](size_t content) {
    mutex_.AssertHeld();
    return contents_[content].uses > 0;
  });
  for (const Senders::Duty& duty : senders_.TakeDuties(rank)) {
    v1::DeclareReply::Need& need = *reply.add_needed();
    need.set_index(duty.index);
    need.set_shard(duty.content);
  }
}

absl::Status PendingCheckpoint::Expect(int32_t rank, const v1::Request& put) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(refusal_);
  for (const v1::Piece& piece : put.pieces()) {
    const bool owed = senders_.SenderOf(piece.shard()) == rank;
    const uint64_t size = owed ? contents_[piece.shard()].bytes : 0;
    if (piece.offset() >= size || piece.offset() % kBlockBytes != 0 ||
        piece.length() > size - piece.offset() ||
        (piece.length() % kBlockBytes != 0 && piece.offset() + piece.length() != size)) {
      return Error(Code::kInvalidArgument, "rank ", rank,
                   " put bytes that are not whole blocks of a shard that it owes");
    }
    if (size > kMaxEncodedShardBytes && !piece.block_sizes().empty()) {
      return Error(Code::kInvalidArgument, "a shard of more than ",
                   FormatBytes(kMaxEncodedShardBytes), " must be put raw");
    }
    owed_ -= std::min<uint64_t>(owed_, piece.length());
  }
  return absl::OkStatus();
}

void PendingCheckpoint::Refuse(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  refusal_.Update(why);
}

void PendingCheckpoint::Landed(const v1::Request& put, uint32_t pack, uint64_t offset) {
  const absl::MutexLock lock(&mutex_);
  ++activity_;
  const char* next_digest = put.digests().data();
  uint64_t at = 0;
  for (const v1::Piece& piece : put.pieces()) {
    absl::InlinedVector<Digest, 1> digests(BlockCount(piece.length()));
    const size_t digest_bytes = std::span(digests).size_bytes();
    std::memcpy(digests.data(), next_digest, digest_bytes);
    next_digest += digest_bytes;
    const Range stored = {offset + at, offset + at + LinkBytes(piece)};
    contents_[piece.shard()].landings.try_emplace(
        piece.offset(), Landing{pack,
                                stored,
                                piece.length(),
                                {piece.block_sizes().begin(), piece.block_sizes().end()},
                                std::move(digests)});
    at = NextPieceOffset(at + stored.length());
  }
}

absl::Status PendingCheckpoint::AddExtents(const Content& content, std::vector<Digest>& digests) {
  v1::Shard& located = *content.first;
  located.set_first_block(digests.size());
  if (const std::optional<PreviousCheckpoint::Stored>& stored = content.inherited) {
    digests.insert(digests.end(), stored->digests.begin(), stored->digests.end());
    for (const PackRead& read : stored->reads) {
      AppendExtent(located, read.pack, read.stored, read.block_sizes, read.bytes.length());
    }
    return absl::OkStatus();
  }
  uint64_t end = 0;

  for (const auto& [offset, landing] : content.landings) {
    if (offset != end) break;
    end += landing.length;
    digests.insert(digests.end(), landing.digests.begin(), landing.digests.end());
    AppendExtent(located, landing.pack, landing.stored, landing.block_sizes, landing.length);
  }
  if (end != content.bytes ||
      ShardDigest(std::span(digests).subspan(located.first_block())) != located.digest()) {
    return Error(Code::kAborted, NameOf(*content.first), " was not sent as it was declared");
  }
  return absl::OkStatus();
}

absl::Status PendingCheckpoint::CheckEntries(v1::Summary& summary) const {
  for (auto at = shards_.begin(); at != shards_.end();) {
    const v1::Shard& entry = *at->second.shard;
    std::vector<Box> boxes;
    for (; at != shards_.end() && SameEntry(*at->second.shard, entry); ++at) {
      boxes.push_back(BoxOf(*at->second.shard));
    }
    if (const absl::Status cover = CheckCover(std::move(boxes), ShapeOf(entry)); !cover.ok()) {
      return Annotate(cover, NameOf(entry));
    }
    summary.set_bytes(summary.bytes() + EntryBytes(entry));
    summary.set_blobs(summary.blobs() + (entry.blob() ? 1 : 0));
    summary.set_tensors(summary.tensors() + (entry.blob() ? 0 : 1));
  }
  return absl::OkStatus();
}

absl::Status PendingCheckpoint::Close(v1::Summary& summary) {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  RETURN_IF_ERROR(refusal_);
  return CheckEntries(summary);
}

absl::StatusOr<PendingCheckpoint::Finished> PendingCheckpoint::Finish(
    v1::Root root, std::vector<v1::PackRef> own) {
  const absl::MutexLock lock(&mutex_);
  Finished finished{.manifest = {.root = std::move(root)}, .previous = std::move(previous_)};
  ManifestContent& manifest = finished.manifest;
  v1::Summary& summary = *manifest.root.mutable_summary();
  PackList packs(std::move(own), finished.previous.get());
  for (const Content& content : contents_) {
    if (content.uses == 0) continue;
    RETURN_IF_ERROR(AddExtents(content, manifest.digests));
    for (v1::Extent& extent : *content.first->mutable_extents()) {
      packs.Use(extent, content.inherited.has_value());
      summary.set_stored_bytes(summary.stored_bytes() + StoredRangeOf(extent).length());
    }
  }
  manifest.arena = arena_;
  manifest.shards.reserve(shards_.size());
  for (const auto& [key, declared] : shards_) {
    const v1::Shard& first = *contents_[declared.content].first;
    *declared.shard->mutable_extents() = first.extents();
    declared.shard->set_first_block(first.first_block());
    manifest.shards.push_back(declared.shard);
  }
  RETURN_IF_ERROR(packs.Finish(manifest.root));
  return finished;
}

}  // namespace ckptd::server
