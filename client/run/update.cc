#include "client/run/update.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/clock.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

std::string NameOfPart(const ShardRead& read) {
  return absl::StrCat(BoxOf(*read.view->shard).ToString(), PlaceOf(read.stored->shard));
}

// The first of the reads whose region does not have its digest, or null.
absl::StatusOr<const ShardRead*> FirstWrong(Memory& memory, std::span<const ShardRead* const> reads,
                                            std::span<const Digest> digests) {
  ASSIGN_OR_RETURN(const std::vector<Digest> found, HashRegions(memory, reads));
  for (size_t at = 0; at < reads.size(); ++at) {
    if (found[at] != digests[at]) return reads[at];
  }
  return nullptr;
}

absl::Status CheckRegions(Memory& memory, std::span<const ShardRead* const> reads,
                          std::span<const Digest> digests) {
  ASSIGN_OR_RETURN(const ShardRead* wrong, FirstWrong(memory, reads, digests));
  return wrong == nullptr ? absl::OkStatus() : WrongWhereItLanded(wrong->stored->shard);
}

}  // namespace

void Update::Parts::Add(const ShardRead* read, Digest digest) {
  reads.push_back(read);
  digests.push_back(digest);
}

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
    Group& group = groups.emplace_back(*memory);
    RETURN_IF_ERROR(memory->AwaitStream(options.stream, update->context_->options.timeout));
    RETURN_IF_ERROR(update->Classify(group, reads));
    RETURN_IF_ERROR(group.of_shards.ReadAll(checkpoint, options.progress, report));
    RETURN_IF_ERROR(group.of_parts.ReadAll(checkpoint, options.progress, report));
    RETURN_IF_ERROR(update->ReadCopies(group, checkpoint, options));
  }
  report.duration_to_capture = SteadyNow() - start;
  return update;
}

absl::Status Update::Classify(Group& group, std::span<const ShardRead* const> reads) {
  ASSIGN_OR_RETURN(const std::vector<Digest> held, HashRegions(group.memory, reads));
  for (size_t at = 0; at < reads.size(); ++at) {
    const ShardRead& read = *reads[at];
    const v1::Shard& shard = read.stored->shard;
    const std::string version =
        read.whole() ? AsBytes(held[at]) : context_->held.VersionOf(NameOfPart(read), held[at]);
    const int first = FirstDifferenceAfter(shard, version);
    if (first < 0) {
      group.replaced.push_back(&read);
      continue;
    }
    group.known.Add(&read, held[at]);
    if (first == shard.differences_size()) continue;
    if (read.whole()) {
      group.of_shards.Add(read, first);
      group.checked.Add(&read, DigestFrom(ContentDigest(shard)));
    } else {
      group.of_parts.Add(read, first);
      group.partial.Add(&read, held[at]);
    }
  }
  return absl::OkStatus();
}

absl::Status Update::ReadCopies(Group& group, Checkpoint& checkpoint,
                                const RestoreOptions& options) {
  if (group.replaced.empty()) return absl::OkStatus();
  // On the GPU as far as it has memory to spare, and then on the host.
  const uint64_t spare = group.memory.Spare(options.gpu_headroom);
  Memory& host = context_->memories.host();
  uint64_t on_gpu = 0;
  uint64_t in_all = 0;
  for (const ShardRead* read : group.replaced) {
    ShardRead& copy = group.copies.reads.emplace_back(*read);
    copy.to.pattern = {.start = static_cast<int64_t>(in_all), .run = read->from.bytes()};
    in_all += RoundUp(read->from.bytes(), kPieceAlignment);
    if (in_all <= spare) on_gpu = in_all;
  }
  absl::StatusOr<std::shared_ptr<std::byte>> gpu_room;
  if (on_gpu > 0) gpu_room = group.memory.BorrowSpare(on_gpu, CopyPlace::kGpu);
  if (!gpu_room.ok()) on_gpu = 0;
  group.rooms = {gpu_room.value_or(nullptr), nullptr};
  if (in_all > on_gpu) {
    ASSIGN_OR_RETURN(group.rooms[1], group.memory.differences().BorrowRoom(in_all - on_gpu));
  }
  group.copies.memory_ranges.written = true;
  std::map<Memory*, std::vector<size_t>> by_memory;
  for (ShardRead& copy : group.copies.reads) {
    const bool fits = std::cmp_less(copy.to.pattern.start, on_gpu);
    if (!fits) copy.to.pattern.start -= static_cast<int64_t>(on_gpu);
    copy.to.base = group.rooms[fits ? 0 : 1].get();
    copy.memory = fits ? &group.memory : &host;
    group.copies.memory_ranges.Add(copy.memory, copy.to);
    (fits ? report_.bytes_copied_on_gpu : report_.bytes_copied_to_host) += copy.from.bytes();
    by_memory[copy.memory].push_back(&copy - group.copies.reads.data());
  }
  RETURN_IF_ERROR(checkpoint.Fill(group.copies, options.progress, report_));

  for (const auto& [memory, indexes] : by_memory) {
    std::vector<const ShardRead*> copies;
    for (const size_t index : indexes) copies.push_back(&group.copies.reads[index]);
    ASSIGN_OR_RETURN(const std::vector<Digest> digests, HashRegions(*memory, copies));
    for (size_t at = 0; at < indexes.size(); ++at)
      group.checked.Add(group.replaced[indexes[at]], digests[at]);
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
    ASSIGN_OR_RETURN(const ShardRead* changed,
                     FirstWrong(group.memory, group.known.reads, group.known.digests));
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
  RETURN_IF_ERROR(CopyIn(group));
  RETURN_IF_ERROR(CheckRegions(group.memory, group.checked.reads, group.checked.digests));
  Remember(group.checked);
  return absl::OkStatus();
}

// No stored digest covers a part. That the patches lead back to the old one, and then to the same
// new one again, shows that nothing else has written to it.
absl::Status Update::PatchParts(const Group& group) {
  Parts patched{group.partial.reads};
  RETURN_IF_ERROR(group.of_parts.Apply());
  ASSIGN_OR_RETURN(patched.digests, HashRegions(group.memory, patched.reads));
  for (const Parts* wanted : {&group.partial, &std::as_const(patched)}) {
    RETURN_IF_ERROR(group.of_parts.Apply());
    RETURN_IF_ERROR(CheckRegions(group.memory, wanted->reads, wanted->digests));
  }
  Remember(patched);
  return absl::OkStatus();
}

absl::Status Update::CopyIn(const Group& group) {
  if (group.replaced.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const MemoryMap::BorrowedQueue queue, context_->memories.Borrow(group.memory));
  for (const std::shared_ptr<std::byte>& room : group.rooms) {
    for (size_t at = 0; at < group.replaced.size(); ++at) {
      const Region& copy = group.copies.reads[at].to;
      if (copy.base == room.get())
        RETURN_IF_ERROR(queue->CopyIn(copy.At(0), Span::Whole(group.replaced[at]->to)));
    }
    RETURN_IF_ERROR(queue->Wait());
  }
  return absl::OkStatus();
}

void Update::Remember(const Parts& parts) {
  for (size_t at = 0; at < parts.reads.size(); ++at) {
    const ShardRead& read = *parts.reads[at];
    if (!read.whole())
      context_->held.Remember(NameOfPart(read), parts.digests[at],
                              ContentDigest(read.stored->shard));
  }
}

}  // namespace ckptd::client
