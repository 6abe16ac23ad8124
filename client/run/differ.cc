#include "client/run/differ.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// A smaller shard takes less to send than to describe as a chain.
constexpr uint64_t kLeastToCompare = 4 * kKiB;
// What has no reference is read back so much at a time.
constexpr uint64_t kReadBackBytes = 8 * kSegmentBytes;

// Views that overlap cannot be patched in place. But of tied tensors a restore fills only one, so
// the first of those can have a difference, which the server gives to all.
std::vector<Differ::Source> Comparable(std::span<const Differ::Source> sources) {
  std::vector<std::pair<Range, size_t>> by_address;
  by_address.reserve(sources.size());
  for (size_t at = 0; at < sources.size(); ++at)
    by_address.emplace_back(sources[at].second->region.Addresses(), at);
  std::vector<size_t> chosen;
  ForEachOverlap(by_address, [&](std::span<const std::pair<Range, size_t>> group) {
    const auto [range, index] = group[0];
    const CaptureSource& source = *sources[index].second;
    const auto tied = [&](const auto& one) {
      return one.first == range &&
             sources[one.second].second->region.pattern == source.region.pattern;
    };
    if (source.region.pattern.dense() && !source.must_copy && range.length() >= kLeastToCompare &&
        range.length() <= kMaxPatchedShardBytes && std::ranges::all_of(group, tied))
      chosen.push_back(index);
  });
  std::ranges::sort(chosen);
  std::vector<Differ::Source> comparable;
  comparable.reserve(chosen.size());
  for (const size_t index : chosen) comparable.push_back(sources[index]);
  return comparable;
}

}  // namespace

Differ::Differ(std::shared_ptr<References> references, std::span<const Source> sources,
               CaptureOptions& options, const std::function<CopyPlace(Memory& gpu)>& place_on)
    : references_(std::move(references)) {
  uint64_t bytes = 0;
  for (const auto& [shard, source] : Comparable(sources)) {
    Shard& added = shards_.emplace_back(Shard{shard, source, {shard, source->region.At(0)}});
    groups_[source->memory].shards.push_back(by_source_[source] = &added);
    bytes += source->region.pattern.run;
  }
  comparison_.emplace(std::max({options.host_budget.value_or(0), kDefaultHostBudget, bytes / 8}));

  std::vector<Memory*> memories;
  memories.reserve(groups_.size());
  for (const auto& [memory, group] : groups_) memories.push_back(memory);
  references_->KeepOnly(memories);
  const CaptureOptions given = options;
  for (auto& [memory, group] : groups_) {
    std::vector<const v1::Shard*> shards;
    shards.reserve(group.shards.size());
    for (const Shard* one : group.shards) shards.push_back(one->shard);
    const bool on_host = memory->on_host();
    const uint64_t budget = on_host            ? given.host_budget.value_or(kDefaultHostBudget)
                            : given.gpu_budget ? *given.gpu_budget
                                               : memory->Spare(given.gpu_headroom);
    group.kept =
        &references_->For(*memory, shards, budget, on_host ? CopyPlace::kHost : place_on(*memory));
    for (size_t at = 0; at < shards.size(); ++at)
      group.shards[at]->reference = group.kept->copies[at];
    std::optional<uint64_t>& left = on_host ? options.host_budget : options.gpu_budget;
    if (left || !on_host) left = std::min(left.value_or(budget), budget - group.kept->bytes);
  }
}

Differ::Shard* Differ::Find(const CaptureSource& source) {
  const auto found = by_source_.find(&source);
  return found == by_source_.end() ? nullptr : found->second;
}

absl::Status Differ::Run(const CancelCheck& cancel_check) {
  absl::Status stopped;
  progress_ = [&](uint64_t /*done*/, uint64_t /*total*/) {
    stopped.Update(cancel_check());
    return stopped.ok();
  };
  absl::Status status;
  for (const auto& [memory, group] : groups_) {
    if (status.ok()) status = CompareKept(*memory, group);
    if (status.ok()) status = CompareOthers(*memory, group);
    if (status.ok()) status = FinishReferences(*memory, group);
  }
  latest_.reset();
  progress_ = {};
  RETURN_IF_ERROR(stopped);
  RETURN_IF_ERROR(status);
  return FinishDifferences();
}

const ManifestIndex::Stored* Differ::EarlierVersionOf(const Shard& shard) {
  if (!std::exchange(looked_up_, true)) {
    auto found = Checkpoint::FindLatestOnce(context_, progress_);
    absl::Status status = found.status();
    if (status.ok()) status = (*found)->ReadManifest({}, progress_, latest_shards_);
    if (status.ok()) latest_ = *std::move(found);
    if (!status.ok() && !absl::IsNotFound(status))
      note_ = absl::StrCat("no differences could be made from the latest step: ", status.message());
  }
  if (latest_ == nullptr) return nullptr;
  const Box box = BoxOf(*shard.shard);
  for (const auto& one : OfRank(latest_shards_.Named(shard.shard->name()), RankOf(*shard.shard))) {
    if (!SameType(one.shard, *shard.shard) || BoxOf(one.shard) != box) continue;
    if (DigestFrom(ContentDigest(one.shard)) == ShardDigest(shard.draft.digests)) break;
    return earlier_[&shard.draft] = &one;
  }
  return nullptr;
}

absl::StatusOr<bool> Differ::ReadBack(Memory& memory, std::span<const EarlierBytes> pieces) {
  if (pieces.empty()) return true;
  if (latest_ == nullptr) return false;
  RestorePlan plan{.memory_ranges = {.written = true}};
  for (const EarlierBytes& piece : pieces) {
    const Pattern from{static_cast<int64_t>(piece.offset), piece.region.pattern.run};
    plan.reads.push_back({earlier_.at(piece.draft), from, &memory, piece.region});
    plan.memory_ranges.Add(&memory, piece.region);
  }
  Report report;
  absl::Status filled = latest_->Fill(plan, progress_, report);
  if (absl::IsCancelled(filled)) return filled;
  if (filled.ok()) return true;
  note_ = absl::StrCat("no differences could be made from the latest step: ", filled.message());
  latest_.reset();
  return false;
}

absl::Status Differ::CompareKept(Memory& memory, const Group& group) {
  const bool saved = std::exchange(group.kept->saved, false);
  std::vector<EarlierBytes> pieces;
  for (Shard* shard : group.shards) {
    if (shard->reference == nullptr || (!saved && EarlierVersionOf(*shard) == nullptr)) continue;
    pieces.push_back({&shard->draft, 0, {shard->reference, {.run = ShardBytes(*shard->shard)}}});
  }
  ASSIGN_OR_RETURN(const bool there, saved ? true : ReadBack(memory, pieces));
  return there ? comparison_->Compare(memory, pieces) : absl::OkStatus();
}

absl::Status Differ::CompareOthers(Memory& memory, const Group& group) {
  std::vector<Shard*> shards;
  uint64_t size = 0;
  for (Shard* shard : group.shards) {
    if (shard->reference != nullptr || EarlierVersionOf(*shard) == nullptr) continue;
    shards.push_back(shard);
    size = std::min(size + RoundUp(ShardBytes(*shard->shard), kPieceAlignment), kReadBackBytes);
  }
  if (shards.empty()) return absl::OkStatus();
  const auto room = memory.on_host() ? memory.differences().BorrowRoom(size)
                                     : memory.BorrowSpare(size, CopyPlace::kGpu);
  if (!room.ok()) {
    note_ = absl::StrCat("there was no memory to make differences in: ", room.status().message());
    return absl::OkStatus();
  }
  std::vector<EarlierBytes> pieces;
  uint64_t used = 0;
  const auto compare = [&] {
    ASSIGN_OR_RETURN(const bool there, ReadBack(memory, pieces));
    if (there) RETURN_IF_ERROR(comparison_->Compare(memory, pieces));
    pieces.clear();
    used = 0;
    return absl::OkStatus();
  };
  for (Shard* shard : shards) {
    const uint64_t bytes = ShardBytes(*shard->shard);
    for (uint64_t at = 0; at < bytes && !shard->draft.given_up;) {
      const uint64_t left = size - used;
      const uint64_t length = bytes - at <= left ? bytes - at : RoundDown(left, kSegmentBytes);
      if (length == 0) {
        RETURN_IF_ERROR(compare());
        continue;
      }
      pieces.push_back({&shard->draft, at, {room->get() + used, {.run = length}}});
      used += RoundUp(length, kPieceAlignment);
      at += length;
    }
  }
  return compare();
}

absl::Status Differ::FinishReferences(Memory& memory, const Group& group) {
  ASSIGN_OR_RETURN(const MemoryMap::BorrowedQueue queue, context_->memories.Borrow(memory));
  for (const Shard* shard : group.shards) {
    if (shard->reference == nullptr) continue;
    CaptureSource& source = *shard->source;
    if (shard->draft.given_up || shard->draft.before.empty())
      RETURN_IF_ERROR(queue->CopyOut(Span::Whole(source.region), shard->reference));
    source.target = memory.on_host() ? CopyTarget::kHost : CopyTarget::kGpu;
    source.copy_memory = &memory;
    source.copy = {shard->reference, {.run = source.region.pattern.run}};
  }
  return queue->Wait();
}

absl::Status Differ::FinishDifferences() {
  std::vector<Shard*> changed;
  std::vector<Span> spans;
  for (Shard& shard : shards_) {
    const DifferenceDraft& draft = shard.draft;
    if (draft.given_up || draft.size == 0 || draft.before.size() != draft.digests.size()) continue;
    shard.stored = {draft.stored[0].data(), {.run = draft.size}};
    if (draft.stored.size() > 1) {
      for (const std::span<std::byte> some : draft.stored)
        shard.joined.insert(shard.joined.end(), some.begin(), some.end());
      shard.stored.base = shard.joined.data();
    }
    changed.push_back(&shard);
    spans.push_back(Span::Whole(shard.stored));
  }
  ASSIGN_OR_RETURN(const std::vector<Digest> digests,
                   context_->memories.host().differences().Hash(spans));
  for (auto next = digests.begin(); Shard * shard : changed) {
    const DifferenceDraft& draft = shard->draft;
    const auto blocks = static_cast<ptrdiff_t>(BlockCount(draft.size));
    shard->stored_digests.assign(next, next + blocks);
    next += blocks;
    v1::Difference& difference = shard->difference.emplace();
    difference.set_from(AsBytes(ShardDigest(draft.before)));
    difference.set_to(AsBytes(ShardDigest(draft.digests)));
    difference.mutable_segment_sizes()->Add(draft.segment_sizes.begin(), draft.segment_sizes.end());
    *difference.mutable_stored() = BlobFor(*shard->shard, draft.size);
    difference.mutable_stored()->set_digest(AsBytes(ShardDigest(shard->stored_digests)));
  }
  return absl::OkStatus();
}

void Differ::Saved() {
  for (const auto& [memory, group] : groups_) group.kept->saved = true;
}

void Differ::AddTo(MemoryRanges& memory_ranges) const {
  for (const Shard& shard : shards_) {
    if (shard.reference != nullptr) memory_ranges.Add(shard.source->memory, shard.source->copy);
    if (shard.difference) memory_ranges.Add(&context_->memories.host(), shard.stored);
  }
}

}  // namespace ckptd::client
