#include "server/catalog/pending_checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/digest.h"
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
constexpr uint64_t kChargedAtOnce = 64 * kKiB;

}  // namespace

absl::Status PendingCheckpoint::Declare(int32_t rank, int32_t ranks,
                                        const v1::DeclareRequest& request,
                                        v1::DeclareReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (closed_) return Closed();
  RETURN_IF_ERROR(refusal_);
  if (find_previous_) previous_ = std::exchange(find_previous_, nullptr)();
  if (!request.shards().empty()) ++activity_;
  uncharged_ += request.shards_size() * kBytesPerDeclaration;
  uint32_t& count = counts_[rank];
  for (int at = 0; at < request.shards_size(); ++at) {
    const uint32_t index = count++;
    const bool may_differ =
        std::ranges::binary_search(request.may_differ(), static_cast<uint32_t>(at));
    const absl::StatusOr<bool> differs = Add(request.shards(at), {rank, index}, ranks, may_differ);
    if (!differs.ok()) return refusal_ = differs.status();
    if (*differs) reply.add_differing(index);
    if (uncharged_ < kChargedAtOnce && at + 1 < request.shards_size()) continue;
    RETURN_IF_ERROR(refusal_ = memory_.Add(std::exchange(uncharged_, 0)));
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
  ASSIGN_OR_RETURN(const auto placed, shards_->Place(shard, rank));
  ShardTable::Row& row = *placed.first;
  const bool added = placed.second;
  ContentTable& contents = *contents_;
  if (added) row.may_differ = may_differ;
  const bool differs = !added && contents[row.content].digest != DigestFrom(shard.digest());
  if (differs && !(may_differ && row.may_differ)) {
    return Error(Code::kFailedPrecondition, NameOf(shard), " differs between rank ", row.declarer,
                 " and rank ", rank, "; mark it as per-rank if it should");
  }
  if (differs && rank >= row.declarer) return true;
  if (differs) {
    shards_->Resize(row, shard);
    --contents[row.content].uses;
  }
  if (added || differs) {
    uncharged_ += kBytesPerShard + shard.name().size() + shard.shape_size() * kBytesPerDimension;
    row.content = ContentOf(shard, row);
    ++contents[row.content].uses;
  }
  row.declarer = std::min(row.declarer, rank);
  row.may_differ = row.may_differ && may_differ;
  if (const ContentTable::Content& content = contents[row.content];
      content.bytes > 0 && !content.inherited) {
    const bool unchanged = previous_ != nullptr && previous_->Has(content.digest);
    senders_.Offer(row.content, content.bytes, holder, unchanged);
  }
  return differs;
}

size_t PendingCheckpoint::ContentOf(const v1::Shard& shard, const ShardTable::Row& row) {
  const uint64_t bytes = ShardBytes(shard);
  const Digest digest = DigestFrom(shard.digest());
  const auto [number, fresh] = contents_->Place(digest, bytes, row);
  if (!fresh) return number;
  uncharged_ += kBytesPerContent + BlockCount(bytes) * kBytesPerBlock;
  if (previous_ == nullptr) return number;
  if (const auto stored = previous_->Find(digest, bytes)) contents_->Inherit(number, *stored);
  return number;
}

void PendingCheckpoint::Assign(int32_t rank, v1::DeclareReply& reply) {
  const absl::MutexLock lock(&mutex_);
  owed_ += senders_.Assign([this](size_t content) {
    mutex_.AssertHeld();
    return (*contents_)[content].uses > 0;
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
    const uint64_t size = owed ? (*contents_)[piece.shard()].bytes : 0;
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
    put_ += piece.length();
    put_on_links_ += LinkBytes(piece);
  }
  return absl::OkStatus();
}

uint64_t PendingCheckpoint::owed() {
  const absl::MutexLock lock(&mutex_);
  if (put_on_links_ == put_) return owed_;
  const double share = static_cast<double>(put_on_links_) / static_cast<double>(put_);
  return static_cast<uint64_t>(static_cast<double>(owed_) * share);
}

void PendingCheckpoint::Refuse(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  refusal_.Update(why);
}

void PendingCheckpoint::Landed(const v1::Request& put, uint32_t pack, uint64_t offset) {
  const absl::MutexLock lock(&mutex_);
  ++activity_;
  contents_->Land(put, pack, offset);
}

absl::Status PendingCheckpoint::Close(v1::Summary& summary) {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  RETURN_IF_ERROR(refusal_);
  return shards_->Close(summary);
}

absl::StatusOr<PendingCheckpoint::Finished> PendingCheckpoint::Finish(
    v1::Root root, std::vector<v1::PackRef> own) {
  const absl::MutexLock lock(&mutex_);
  Finished finished{.manifest = {.root = std::move(root)}, .previous = std::move(previous_)};
  ManifestContent& manifest = finished.manifest;
  PackList packs(std::move(own), finished.previous.get());
  RETURN_IF_ERROR(contents_->Finish(packs, manifest.digests, *manifest.root.mutable_summary()));
  manifest.shards = shards_->ordered().size();
  manifest.describe = [shards = shards_, contents = contents_](size_t number, v1::Shard& shard) {
    const ShardTable::Row& row = *shards->ordered()[number];
    ShardTable::Describe(row, shard);
    contents->Describe(row.content, shard);
  };
  RETURN_IF_ERROR(packs.Finish(manifest.root));
  return finished;
}

}  // namespace ckptd::server
