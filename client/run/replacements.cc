#include "client/run/replacements.h"

#include <utility>

#include "client/run/region_digests.h"
#include "common/status.h"

namespace ckptd::client {

// NOLINTNEXTLINE(misc-no-recursion): one level deep, since no copy overlaps another.
absl::Status Replacements::Read(Checkpoint& checkpoint, uint64_t spare, const Progress& progress,
                                Report& report) {
  if (targets_.empty()) return absl::OkStatus();
  uint64_t on_gpu = 0;
  uint64_t in_all = 0;
  for (const ShardRead& target : targets_) {
    ShardRead& copy = copies_.reads.emplace_back(target);
    copy.overlaps = false;
    copy.to.pattern = {.start = static_cast<int64_t>(in_all), .run = target.from.bytes()};
    in_all += RoundUp(target.from.bytes(), kPieceAlignment);
    if (in_all <= spare) on_gpu = in_all;
  }
  if (on_gpu > 0) rooms_[0] = memory_.BorrowSpare(on_gpu, CopyPlace::kGpu).value_or(nullptr);
  if (rooms_[0] == nullptr) on_gpu = 0;
  if (in_all > on_gpu) {
    ASSIGN_OR_RETURN(rooms_[1], memory_.differences().BorrowRoom(in_all - on_gpu));
  }
  copies_.memory_ranges.written = true;
  std::array<std::vector<const ShardRead*>, 2> by_room;
  for (ShardRead& copy : copies_.reads) {
    const bool fits = std::cmp_less(copy.to.pattern.start, on_gpu);
    if (!fits) copy.to.pattern.start -= static_cast<int64_t>(on_gpu);
    copy.to.base = rooms_[fits ? 0 : 1].get();
    copy.memory = fits ? &memory_ : &memories_.host();
    copies_.memory_ranges.Add(copy.memory, copy.to);
    (fits ? report.bytes_copied_on_gpu : report.bytes_copied_to_host) += copy.from.bytes();
    by_room[fits ? 0 : 1].push_back(&copy);
  }
  RETURN_IF_ERROR(checkpoint.Fill(copies_, progress, report));
  for (const std::vector<const ShardRead*>& copies : by_room) {
    if (copies.empty()) continue;
    ASSIGN_OR_RETURN(const std::vector<Digest> some, HashRegions(*copies[0]->memory, copies));
    digests_.insert(digests_.end(), some.begin(), some.end());
  }
  return absl::OkStatus();
}

absl::Status Replacements::Apply() const {
  if (targets_.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const MemoryMap::BorrowedQueue queue, memories_.Borrow(memory_));
  ExpectedDigests expected;
  for (const std::shared_ptr<std::byte>& room : rooms_) {
    for (size_t at = 0; at < targets_.size(); ++at) {
      const Region& copy = copies_.reads[at].to;
      if (copy.base != room.get()) continue;
      RETURN_IF_ERROR(queue->CopyIn(copy.At(0), Span::Whole(targets_[at].to)));
      expected.Add(&targets_[at], digests_[at]);
    }
    RETURN_IF_ERROR(queue->Wait());
  }
  return expected.Check(memory_);
}

}  // namespace ckptd::client
