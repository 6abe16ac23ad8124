#include "client/run/update.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/plan/changed_blocks.h"
#include "common/clock.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

std::string NameOfPart(const ShardRead& read) {
  return absl::StrCat(BoxOf(*read.view->shard).ToString(), PlaceOf(read.stored->shard));
}

// Whether the manifest's digests tell which of its blocks the region has.
bool HasBlocksToCompare(const ShardRead& read) {
  const uint64_t bytes = read.from.bytes();
  return read.whole() && read.to.pattern.dense() && IsItsBase(read.stored->shard) &&
         bytes > kBlockBytes && bytes <= kMaxPatchedShardBytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Update>> Update::Fetch(Checkpoint& checkpoint, const State& state,
                                                      const RestoreOptions& options) {
  const absl::Time start = SteadyNow();
  std::unique_ptr<Update> update(new Update(checkpoint.context(), options.peek));
  Report& report = update->report_;
  update->views_ = ForRank(state, update->context_->options.rank);
  ASSIGN_OR_RETURN(update->plan_,
                   checkpoint.Plan(update->views_, options, update->shards_, report));
  report.transport = "none";
  std::map<Memory*, std::vector<const ShardRead*>> by_memory;
  for (const ShardRead& read : update->plan_.reads) by_memory[read.memory].push_back(&read);

  const absl::MutexLock lock(&update->mutex_);
  std::deque<Group>& groups = update->groups_.emplace();
  for (const auto& [memory, reads] : by_memory) {
    Group& group = groups.emplace_back(*memory, update->context_->memories);
    RETURN_IF_ERROR(memory->AwaitStream(options.stream, update->context_->options.timeout));
    ASSIGN_OR_RETURN(const auto unknown, update->Classify(group, reads));
    RETURN_IF_ERROR(PlanReplacements(group, unknown, checkpoint, options.progress));
    RETURN_IF_ERROR(group.of_shards.ReadAll(checkpoint, options.progress, report));
    RETURN_IF_ERROR(group.of_parts.ReadAll(checkpoint, options.progress, report));
    const uint64_t spare = group.replaced.empty() ? 0 : memory->Spare(options.gpu_headroom);
    RETURN_IF_ERROR(group.replaced.Read(checkpoint, spare, options.progress, report));
  }
  report.duration_to_capture = SteadyNow() - start;
  return update;
}

absl::StatusOr<std::vector<const ShardRead*>> Update::Classify(
    Group& group, std::span<const ShardRead* const> reads) {
  ASSIGN_OR_RETURN(const std::vector<Digest> held, HashRegions(group.memory, reads));
  std::vector<const ShardRead*> unknown;
  for (size_t at = 0; at < reads.size(); ++at) {
    const ShardRead& read = *reads[at];
    const v1::Shard& shard = read.stored->shard;
    const std::string version =
        read.whole() ? AsBytes(held[at]) : context_->held.VersionOf(NameOfPart(read), held[at]);
    const int first = FirstDifferenceAfter(shard, version);
    const bool current = first == shard.differences_size();
    if (read.whole() && !current) group.after.Add(&read, DigestFrom(ContentDigest(shard)));
    // Shared bytes would be patched twice.
    if (first < 0 || (read.overlaps && !current)) {
      unknown.push_back(&read);
      continue;
    }
    group.before.Add(&read, held[at]);
    if (current && read.overlaps) group.after.Add(&read, held[at]);
    if (current) continue;
    (read.whole() ? group.of_shards : group.of_parts).Add(read, first);
    if (!read.whole()) group.partial.Add(&read, held[at]);
  }
  return unknown;
}

absl::Status Update::PlanReplacements(Group& group, std::span<const ShardRead* const> unknown,
                                      Checkpoint& checkpoint, const Progress& progress) {
  std::vector<const ShardRead*> reads;
  std::vector<const ManifestIndex::Stored*> shards;
  for (const ShardRead* read : unknown) {
    if (HasBlocksToCompare(*read)) {
      reads.push_back(read);
      shards.push_back(read->stored);
    } else {
      group.replaced.Add(*read);
    }
  }
  ASSIGN_OR_RETURN(const auto held, HashBlocksOf(group.memory, reads));
  ASSIGN_OR_RETURN(const auto stored, checkpoint.ReadDigests(shards, progress));
  for (size_t at = 0; at < reads.size(); ++at) {
    const Ranges runs = BytesToSend(stored[at], AsBytes(held[at]), reads[at]->from.bytes());
    if (runs != Ranges{{0, reads[at]->from.bytes()}})
      group.before.Add(reads[at], ShardDigest(held[at]));
    for (const Range& run : runs) {
      ShardRead blocks = *reads[at];
      blocks.from = {static_cast<int64_t>(run.begin), run.length()};
      blocks.to = {reads[at]->to.At(run.begin), {.run = run.length()}};
      group.replaced.Add(std::move(blocks));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Report> Update::Apply(void* stream) {
  const absl::Time start = SteadyNow();
  const absl::MutexLock lock(&mutex_);
  if (!groups_) return absl::InvalidArgumentError("the update has been used; fetch another");
  for (const Group& group : *groups_)
    RETURN_IF_ERROR(group.memory.AwaitStream(stream, context_->options.timeout));
  const std::deque<Group> groups = *std::exchange(groups_, std::nullopt);
  for (const Group& group : groups) {
    ASSIGN_OR_RETURN(const ShardRead* changed, group.before.FirstWrong(group.memory));
    if (changed == nullptr) continue;
    return Error(Code::kAborted, NameOf(changed->stored->shard),
                 " has changed since the fetch, so nothing was written; fetch again");
  }
  for (const Group& group : groups) {
    const absl::Status changed = Change(group);
    if (changed.ok()) continue;
    return Error(Code::kDataLoss,
                 "the state is now a mixture of versions, until another update of "
                 "it succeeds: ",
                 changed.message());
  }
  if (!peek_) context_->lineage.Restored(report_.step, report_.id);
  report_.duration = SteadyNow() - start;
  return report_;
}

absl::Status Update::Change(const Group& group) {
  RETURN_IF_ERROR(group.of_shards.Apply());
  RETURN_IF_ERROR(PatchParts(group));
  RETURN_IF_ERROR(group.replaced.Apply());
  RETURN_IF_ERROR(group.after.Check(group.memory));
  for (size_t at = 0; at < group.replaced.targets().size(); ++at)
    Remember(group.replaced.targets()[at], group.replaced.digests()[at]);
  return absl::OkStatus();
}

// No stored digest covers a part. That the patches lead back to the old one, and then to the same
// new one again, shows that nothing else has written to it.
absl::Status Update::PatchParts(const Group& group) {
  ExpectedDigests patched{group.partial.reads};
  RETURN_IF_ERROR(group.of_parts.Apply());
  ASSIGN_OR_RETURN(patched.digests, HashRegions(group.memory, patched.reads));
  for (const ExpectedDigests* wanted : {&group.partial, &std::as_const(patched)}) {
    RETURN_IF_ERROR(group.of_parts.Apply());
    RETURN_IF_ERROR(wanted->Check(group.memory));
  }
  for (size_t at = 0; at < patched.reads.size(); ++at)
    Remember(*patched.reads[at], patched.digests[at]);
  return absl::OkStatus();
}

void Update::Remember(const ShardRead& read, Digest digest) {
  if (!read.whole())
    context_->held.Remember(NameOfPart(read), digest, ContentDigest(read.stored->shard));
}

}  // namespace ckptd::client
