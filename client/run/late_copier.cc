#include "client/run/late_copier.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// A copy over PCIe is not much quicker than such a store.
constexpr double kFastStore = 24e9;
constexpr absl::Duration kBearableWait = absl::Milliseconds(10);
// What has been pushed must be answered before the capture, so no more is pushed than the store
// takes in this time.
constexpr double kSecondsInFlight = 0.04;
constexpr uint64_t kLeastInFlight = 16 * kSlotBytes;
// The job's own copies would queue behind more.
constexpr size_t kCopiesAtOnce = 4;
constexpr absl::Duration kCopierTurn = absl::Milliseconds(1);
// Whole batches fill at least this much of a chunk.
constexpr uint64_t kChunkHolds = PinnedPool::kChunkBytes - kSlotBytes;

constexpr char kStoreWasSlow[] =
    "the store would have kept the job waiting, so the state was copied to pinned host memory";

// Starts copying a put's pieces to `slot`, in the form and the places that they have on the server.
absl::Status StartLayingOut(const Batch& put, Queue& queue, std::byte* slot) {
  const std::vector<uint64_t> offsets = OffsetsInPut(put.request);
  if (put.needs_codec()) return queue.Encode(PlaceBlocks(put, offsets), slot);
  for (size_t piece = 0; piece < put.spans.size(); ++piece)
    RETURN_IF_ERROR(queue.CopyOut(put.spans[piece], slot + offsets[piece]));
  return queue.Start();
}

}  // namespace

LateCopier::LateCopier(Context& context, LateBudgets budgets, const Demand& demand)
    : context_(context),
      budgets_(std::move(budgets)),
      demand_(demand),
      host_chunks_(budgets_.host ? context.memories.pinned().Allowance(budgets_.gpus.size()) : 0) {}

absl::Status LateCopier::Add(Batch batch, PutStream& stream) {
  const uint64_t size = OffsetsInPut(batch.request).back();
  undecided_bytes_ += batch.bytes;
  undecided_size_ += size;
  entries_.push_back({std::move(batch), size});
  const bool likely_copied =
      context_.pace.copied_to_host ||
      std::ranges::any_of(budgets_.gpus, [](const LateBudgets::Gpu& gpu) { return gpu.bytes > 0; });
  if (likely_copied && !demand_.waits_for_the_end()) return absl::OkStatus();
  RETURN_IF_ERROR(stream.transfer().Check());
  return Feed(stream);
}

absl::Status LateCopier::PushOrCopy(PutStream& stream) {
  if (!demand_.waits_for_the_end()) TakeGpuRoom();
  while (true) {
    if (!host_begun_ && HostCopyPays(stream)) BeginHostCopy();
    TakeHostRoom();
    RETURN_IF_ERROR(Feed(stream));
    const bool wants_room = pushed_too_ && host_end_ > 0 && chunks_taken_ > 0;
    if (to_copy_.empty() && undecided_bytes_ == 0 && !wants_room) break;
    RETURN_IF_ERROR(stream.transfer().Check(to_copy_.empty() ? kCopierTurn : absl::ZeroDuration()));
    if (!to_copy_.empty()) RETURN_IF_ERROR(CopyNext());
  }
  for (; !copying_.empty(); copying_.pop_front()) RETURN_IF_ERROR(copying_.front()->Wait());
  context_.pace.copied_to_host = chunks_taken_ > 0;
  return absl::OkStatus();
}

bool LateCopier::Place(Entry& entry, Room& room) {
  if (entry.size > room.region.pattern.run - room.used) return false;
  entry.room = &room;
  entry.offset = std::exchange(room.used, room.used + entry.size);
  to_copy_.push_back(&entry);
  if (entry.pushed) return true;
  undecided_bytes_ -= entry.batch.bytes;
  undecided_size_ -= entry.size;
  return true;
}

void LateCopier::TakeGpuRoom() {
  for (const LateBudgets::Gpu& gpu : budgets_.gpus) {
    std::vector<Entry*> chosen;
    uint64_t size = 0;
    for (Entry& entry : std::views::reverse(entries_)) {
      if (entry.batch.memory != gpu.memory || entry.size > gpu.bytes - size) continue;
      chosen.push_back(&entry);
      size += entry.size;
    }
    if (chosen.empty()) continue;
    // Without it, they are sent in place or copied to the host.
    const auto spare = gpu.memory->BorrowSpare(size, gpu.place);
    if (!spare.ok()) continue;
    Room& room = rooms_.emplace_back(Room{gpu.memory, {spare->get(), {.run = size}}, 0, *spare});
    for (Entry* entry : chosen) Place(*entry, room);
  }
}

bool LateCopier::HostCopyPays(const PutStream& stream) const {
  // A copy is not taken back, so a slow start counts only once it has lasted a quarter of the time.
  const absl::Duration time_left = demand_.time_left();
  const std::optional<double> rate = stream.rate(time_left / 3);
  if (host_chunks_ == 0 || undecided_bytes_ == 0 || !rate || *rate >= kFastStore) return false;
  const auto left = static_cast<double>(undecided_bytes_ + stream.bytes_in_flight());
  return absl::Seconds(left / *rate) > time_left + kBearableWait;
}

void LateCopier::BeginHostCopy() {
  host_begun_ = true;
  host_end_ = entries_.size();
  uint64_t size = 0;
  for (const Entry& entry : entries_) size += entry.room == nullptr ? entry.size : 0;
  pushed_too_ = size <= std::min(2 * undecided_size_, host_chunks_ * kChunkHolds);
  host_chunks_ = std::min(host_chunks_, (pushed_too_ ? size : undecided_size_) / kChunkHolds + 1);
}

void LateCopier::TakeHostRoom() {
  for (; host_end_ > 0; --host_end_) {
    Entry& entry = entries_[host_end_ - 1];
    if (entry.room != nullptr || (entry.pushed && !pushed_too_)) continue;
    if (chunks_taken_ > 0 && Place(entry, rooms_.back())) continue;
    absl::StatusOr<std::span<std::byte>> chunk;
    if (chunks_taken_ < host_chunks_) {
      chunk =
          context_.memories.pinned().Chunk(chunks_taken_, host_chunks_, *budgets_.gpus[0].memory);
    }
    if (!chunk.ok()) host_end_ = host_chunks_ = 0;  // The rest is sent in place.
    if (!chunk.ok() || chunk->empty()) return;
    ++chunks_taken_;
    Place(entry, rooms_.emplace_back(
                     Room{&context_.memories.host(), {chunk->data(), {.run = chunk->size()}}}));
  }
}

absl::Status LateCopier::Feed(PutStream& stream) {
  const uint64_t most =
      std::max(kLeastInFlight, static_cast<uint64_t>(stream.rate().value_or(0) * kSecondsInFlight));
  for (; next_push_ < entries_.size(); ++next_push_) {
    Entry& entry = entries_[next_push_];
    if (entry.room != nullptr) continue;
    const uint64_t room = (host_chunks_ - std::min(host_chunks_, chunks_taken_)) * kChunkHolds;
    const bool may_be_copied = undecided_size_ <= room && !demand_.waits_for_the_end();
    if (stream.transfer().full() || (may_be_copied && stream.bytes_in_flight() >= most)) break;
    entry.pushed = true;
    undecided_bytes_ -= entry.batch.bytes;
    undecided_size_ -= entry.size;
    RETURN_IF_ERROR(stream.Push(entry.batch));
  }
  return absl::OkStatus();
}

absl::Status LateCopier::CopyNext() {
  if (copying_.size() == kCopiesAtOnce) {
    RETURN_IF_ERROR(copying_.front()->Wait());
    copying_.pop_front();
  }
  const Entry& entry = *to_copy_.front();
  to_copy_.pop_front();
  ASSIGN_OR_RETURN(MemoryMap::BorrowedQueue queue, context_.memories.Borrow(*entry.batch.memory));
  ++copied_;
  return StartLayingOut(entry.batch, *copying_.emplace_back(std::move(queue)),
                        entry.room->region.At(entry.offset));
}

Batch LateCopier::CopyOf(const Entry& entry, const Numbers* numbers, Report& report) {
  const Batch& batch = entry.batch;
  Batch copy{.as_stored = true};
  copy.request.set_kind(v1::Request::PUT);
  const std::vector<uint64_t> offsets = OffsetsInPut(batch.request);
  absl::string_view digests = batch.request.digests();
  for (size_t index = 0; index < batch.shards.size(); ++index) {
    v1::Piece piece = batch.request.pieces(static_cast<int>(index));
    const absl::string_view own = digests.substr(0, BlockCount(piece.length()) * sizeof(Digest));
    digests.remove_prefix(own.size());
    if (numbers != nullptr && !numbers->contains(batch.shards[index])) continue;
    if (numbers != nullptr) piece.set_shard(numbers->at(batch.shards[index]));
    const Span span{&entry.room->region, entry.offset + offsets[index], LinkBytes(piece)};
    Append(copy, std::move(piece), *batch.shards[index], entry.room->memory, span);
    absl::StrAppend(copy.request.mutable_digests(), own);
  }
  if (entry.room->memory->on_host()) {
    report.bytes_copied_to_host += copy.bytes;
    report.bytes_staged += copy.bytes;
    AddNew(report.fallbacks, std::array{std::string(kStoreWasSlow)});
  } else {
    report.bytes_copied_on_gpu += copy.bytes;
  }
  return copy;
}

std::vector<Batch> LateCopier::CopiesToSend(Report& report) const {
  std::vector<Batch> copies;
  for (const Entry& entry : entries_) {
    if (!entry.pushed) copies.push_back(CopyOf(entry, nullptr, report));
  }
  return copies;
}

std::optional<std::vector<Batch>> LateCopier::CopiesFor(const Numbers& numbers,
                                                        Report& report) const {
  std::vector<Batch> copies;
  absl::flat_hash_set<const v1::Shard*> found;
  for (const Entry& entry : entries_) {
    Batch copy = CopyOf(entry, &numbers, report);
    found.insert(copy.shards.begin(), copy.shards.end());
    if (!copy.shards.empty()) copies.push_back(std::move(copy));
  }
  return found.size() == numbers.size() ? std::optional(std::move(copies)) : std::nullopt;
}

void LateCopier::AddTo(MemoryRanges& memory_ranges) const {
  for (const Room& room : rooms_) memory_ranges.Add(room.memory, room.region);
}

}  // namespace ckptd::client
