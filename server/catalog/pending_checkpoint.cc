#include "server/catalog/pending_checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/digest.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/catalog/chain_plan.h"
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
  RETURN_IF_ERROR(CheckChain(shard));
  const bool foreign = shard.has_rank() && (shard.rank() < rank || shard.rank() - rank >= ranks);
  if (shard.digest().size() != sizeof(Digest) || foreign) {
    return Error(Code::kInvalidArgument, "rank ", rank, " declared ", NameOf(shard), " wrongly");
  }
  ASSIGN_OR_RETURN(const auto placed, shards_->Place(shard, rank));
  ShardTable::Row& row = *placed.first;
  const bool added = placed.second;
  ContentTable& contents = *contents_;
  if (added) row.may_differ = may_differ;
  const bool differs = !added && contents.DigestOf(row) != DigestFrom(ContentDigest(shard));
  if (differs && !(may_differ && row.may_differ)) {
    return Error(Code::kFailedPrecondition, NameOf(shard), " differs between rank ", row.declarer,
                 " and rank ", rank, "; mark it as per-rank if it should");
  }
  if (differs && rank >= row.declarer) return true;
  if (differs) {
    shards_->Resize(row, shard);
    contents.CountUse(row, -1);
    chains_.clear();  // Nobody may send the bytes of the row's chain any more.
  }
  if (added || differs) {
    uncharged_ += kBytesPerShard + shard.name().size() + shard.shape_size() * kBytesPerDimension;
    Store(shard, row);
    contents.CountUse(row, 1);
  }
  row.declarer = std::min(row.declarer, rank);
  row.may_differ = row.may_differ && may_differ;
  Offer(shard, row, holder);
  return differs;
}

void PendingCheckpoint::Store(const v1::Shard& shard, ShardTable::Row& row) {
  using enum PreviousCheckpoint::Packs;
  const std::pair key(DigestFrom(ContentDigest(shard)), ShardBytes(shard));
  const auto known = chains_.find(key);
  row.chain = known == chains_.end() ? nullptr : known->second;
  if (row.chain != nullptr) {
    row.content = row.chain->base;
    return;
  }
  const ChainPlan plan = PlanChain(shard, previous_.get());
  const bool own_base = plan.base == shard.digest();
  row.content = ContentOf(plan.base, key.second, row, own_base ? kHalfInUse : kAny);
  if (plan.differences.empty()) return;
  Chain chain{.base = row.content};
  for (const v1::Difference* one : plan.differences) {
    Chain::Link& link = chain.links.emplace_back();
    link.difference.set_from(one->from());
    link.difference.set_to(one->to());
    *link.difference.mutable_segment_sizes() = one->segment_sizes();
    link.content = ContentOf(one->stored().digest(), ShardBytes(one->stored()), row, kAny);
    uncharged_ += kBytesPerShard + one->segment_sizes_size() * sizeof(uint32_t);
  }
  row.chain = chains_[key] = contents_->Add(std::move(chain));
}

size_t PendingCheckpoint::ContentOf(const std::string& digest, uint64_t bytes,
                                    const ShardTable::Row& row, PreviousCheckpoint::Packs packs) {
  const auto [number, fresh] = contents_->Place(DigestFrom(digest), bytes, row);
  if (!fresh) return number;
  uncharged_ += kBytesPerContent + BlockCount(bytes) * kBytesPerBlock;
  if (previous_ == nullptr) return number;
  if (const auto stored = previous_->Find(DigestFrom(digest), bytes, packs))
    contents_->Inherit(number, *stored);
  return number;
}

void PendingCheckpoint::Offer(const v1::Shard& shard, const ShardTable::Row& row,
                              Senders::Holder holder) {
  const size_t links = row.chain == nullptr ? 0 : row.chain->links.size();
  for (size_t at = 0; at <= links; ++at) {
    const size_t number = at == 0 ? row.content : row.chain->links[at - 1].content;
    const ContentTable::Content& content = (*contents_)[number];
    if (content.bytes == 0 || content.inherited) continue;
    for (holder.layer = 0; holder.layer < LayerCount(shard); ++holder.layer) {
      if (DigestFrom(LayerOf(shard, holder.layer).digest()) != content.digest) continue;
      const bool unchanged = previous_ != nullptr && previous_->Has(content.digest);
      senders_.Offer(number, content.bytes, holder, unchanged);
    }
  }
}

void PendingCheckpoint::Assign(int32_t rank, v1::DeclareReply& reply) {
  const absl::MutexLock lock(&mutex_);
  owed_ += senders_.Assign([this](size_t content) {
    mutex_.AssertHeld();
    return (*contents_)[content].uses > 0;
  });
  uint64_t room = kMaxReplyBytes / 2;
  for (const Senders::Duty& duty : senders_.TakeDuties(rank)) {
    v1::DeclareReply::Need& need = *reply.add_needed();
    need.set_index(duty.index);
    need.set_shard(duty.content);
    need.set_layer(duty.layer);
    const ContentTable::Content& content = (*contents_)[duty.content];
    if (previous_ == nullptr || duty.layer > 0 || content.bytes <= kBlockBytes ||
        BlockCount(content.bytes) * sizeof(Digest) > room) {
      continue;
    }
    const v1::Shard shard = ShardTable::Described(*content.first);
    need.set_stored_blocks(std::string(AsBytes(previous_->UsableBlocksAt(shard))));
    room -= std::min<uint64_t>(room, need.stored_blocks().size());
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
  RETURN_IF_ERROR(contents_->Finish(finished.previous.get(), packs, manifest.digests,
                                    *manifest.root.mutable_summary()));
  manifest.shards = shards_->ordered().size();
  manifest.describe = [shards = shards_, contents = contents_](size_t number, v1::Shard& shard) {
    const ShardTable::Row& row = *shards->ordered()[number];
    ShardTable::Describe(row, shard);
    contents->Describe(row, shard);
  };
  RETURN_IF_ERROR(packs.Finish(manifest.root));
  return finished;
}

}  // namespace ckptd::server
