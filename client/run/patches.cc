#include "client/run/patches.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/plan/get_planner.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// While one window is applied, the others arrive.
constexpr uint64_t kPatchWindowBytes = 64 * kMiB;
constexpr size_t kPatchWindows = 3;
static_assert(kPatchWindowBytes >= kMaxStoredSegmentBytes);

}  // namespace

void Patches::Add(const ShardRead& read, int first) {
  const v1::Shard& shard = read.stored->shard;
  const Range wanted = {read.from.start / kSegmentBytes,
                        read.from.OffsetOf(read.from.bytes() - 1) / kSegmentBytes + 1};
  for (int at = first; at < shard.differences_size(); ++at) {
    const v1::Difference& difference = shard.differences(at);
    Get* open = nullptr;
    int64_t offset = 0;
    for (uint64_t segment = 0; segment < wanted.end; ++segment) {
      const uint32_t size = difference.segment_sizes(static_cast<int>(segment));
      if (segment >= wanted.begin && size > 0) {
        if (open == nullptr || open->stored.from.run + size > kPatchWindowBytes) {
          open = &gets_.emplace_back(Get{
              {&read.stored->differences[at], {.start = offset}}, &read, &difference, {segment}});
        }
        open->stored.from.run += size;
        open->segments.end = segment + 1;
      }
      offset += size;
    }
  }
}

absl::StatusOr<std::vector<size_t>> Patches::LayOut(Memory& host, bool keep, MemoryRanges& ranges) {
  std::ranges::sort(gets_, {}, [](const Get& get) {
    const v1::Extent& extent = get.stored.stored->shard.extents(0);
    return std::tuple(extent.pack(), extent.offset(), get.stored.from.start);
  });
  std::vector<size_t> windows = {0};
  uint64_t size = 0;
  for (uint64_t at = 0, start = 0, filled = 0; at < gets_.size(); ++at) {
    ShardRead& read = gets_[at].stored;
    if (filled + read.from.run > kPatchWindowBytes) {
      start = keep ? start + filled : windows.size() % kPatchWindows * kPatchWindowBytes;
      filled = 0;
      windows.push_back(at);
    }
    read.to.pattern = {.start = static_cast<int64_t>(start + filled), .run = read.from.run};
    filled += read.from.run;
    size = std::max(size, start + filled);
  }
  windows.push_back(gets_.size());
  ASSIGN_OR_RETURN(room_, memory_.differences().BorrowRoom(size));
  for (Get& get : gets_) {
    get.stored.memory = &host;
    get.stored.to.base = room_.get();
  }
  ranges = {.by_memory = {{&host, {{room_.get(), size}}}}, .written = true};
  return windows;
}

absl::Status Patches::Read(Checkpoint& checkpoint, const Progress& progress, Report& report,
                           bool keep) {
  if (gets_.empty()) return absl::OkStatus();
  RestorePlan plan;
  ASSIGN_OR_RETURN(const std::vector<size_t> windows,
                   LayOut(checkpoint.context()->memories.host(), keep, plan.memory_ranges));
  absl::flat_hash_map<const Region*, size_t> window_of;
  for (size_t window = 0; window + 1 < windows.size(); ++window) {
    for (size_t at = windows[window]; at < windows[window + 1]; ++at) {
      plan.reads.push_back(gets_[at].stored);
      window_of[&gets_[at].stored.to] = window;
    }
  }

  size_t done = 0;  // Windows. Another try goes on from there.
  std::vector<uint64_t> awaited;
  const auto work = [&](Transfer& transfer) {
    awaited.assign(windows.size(), 0);
    transfer.OnDone(
        [&](const Batch& batch) { awaited[window_of.at(batch.spans[0].region)] -= batch.bytes; });
    GetPlanner planner(
        v1::Request::GET, [&](Batch batch) { return transfer.Push(std::move(batch)); },
        transfer.pack_stripes());
    for (size_t next = done; done + 1 < windows.size(); ++done) {
      for (; next + 1 < windows.size() && next < done + kPatchWindows; ++next) {
        for (size_t at = windows[next]; at < windows[next + 1]; ++at) {
          const ShardRead& read = gets_[at].stored;
          awaited[next] += read.from.run;
          RETURN_IF_ERROR(planner.Add(read.stored->shard, read.stored->number, read.from,
                                      read.memory, Span::Whole(read.to)));
        }
        RETURN_IF_ERROR(planner.Flush());
      }
      while (awaited[done] > 0) RETURN_IF_ERROR(transfer.Check(absl::Microseconds(250)));
      if (!keep) RETURN_IF_ERROR(ApplyGets(windows[done], windows[done + 1]));
    }
    return transfer.Finish(report);
  };
  // What the caller counts has arrived already, or is not known.
  const Progress unmoved = [&](uint64_t /*done*/, uint64_t /*total*/) {
    return Consult(progress, keep ? 0 : report.bytes, report.bytes).ok();
  };
  return checkpoint.Read(plan, unmoved, work, report);
}

absl::Status Patches::ApplyGets(size_t begin, size_t end) const {
  std::vector<Patch> patches;
  for (const Get& get : std::span(gets_).subspan(begin, end - begin)) {
    const uint64_t bytes = ShardBytes(get.target->stored->shard);
    const std::byte* stored = get.stored.to.At(0);
    for (uint64_t segment = get.segments.begin; segment < get.segments.end; ++segment) {
      const uint32_t size = get.difference->segment_sizes(static_cast<int>(segment));
      if (size == 0) continue;
      const uint64_t offset = segment * kSegmentBytes;
      patches.push_back({{stored, size},
                         offset,
                         std::min(kSegmentBytes, bytes - offset),
                         &get.target->from,
                         &get.target->to});
      stored += size;
    }
  }
  return memory_.differences().Apply(patches);
}

}  // namespace ckptd::client
