#include "client/transport/registrar.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// Pinning host pages takes time in proportion to their number, and the links wait for it.
constexpr uint64_t kHostWindowBytes = 64 * kMiB;
constexpr uint64_t kGpuWindowBytes = kGiB;
constexpr size_t kRecentWindows = 4;

std::byte* EndOf(std::span<std::byte> bytes) { return bytes.data() + bytes.size(); }

absl::StatusOr<MemoryRegion> RegisterDmaBuf(ibv_pd* domain, Memory& memory,
                                            std::span<std::byte> bytes, int access) {
  ASSIGN_OR_RETURN(const DmaBuf exported, memory.Export(bytes));
  // With the pointer as its iova, work requests address it as they do host memory.
  MemoryRegion region(ibv_reg_dmabuf_mr(domain, exported.offset, bytes.size(),
                                        reinterpret_cast<uintptr_t>(bytes.data()),
                                        exported.fd.get(), access));
  if (region == nullptr) return VerbsError(errno, "register a dma-buf", domain->context);
  return region;
}

}  // namespace

std::vector<std::span<std::byte>> PlanWindows(std::vector<std::span<std::byte>> ranges,
                                              uint64_t largest, bool join_neighbours) {
  std::ranges::sort(ranges, {}, [](std::span<std::byte> range) { return range.data(); });
  std::vector<std::span<std::byte>> windows;
  for (auto range = ranges.begin(); range != ranges.end();) {
    std::byte* begin = range->data();
    std::byte* end = EndOf(*range++);
    for (; range != ranges.end() && range->data() < end + (join_neighbours ? 1 : 0); ++range) {
      end = std::max(end, EndOf(*range));
    }
    for (; begin < end; begin = EndOf(windows.back())) {
      windows.emplace_back(begin, std::min<uint64_t>(largest, end - begin));
    }
  }
  return windows;
}

Registrar::Registrar(ibv_pd* domain, uint64_t max_region_bytes, const MemoryRanges& memory_ranges)
    : domain_(domain), written_(memory_ranges.written) {
  for (auto [memory, ranges] : memory_ranges.by_memory) {
    for (std::span<std::byte>& range : ranges) range = memory->Enclose(range);
    const bool host = memory->on_host();
    const uint64_t largest =
        std::min(host ? kHostWindowBytes : kGpuWindowBytes, std::bit_floor(max_region_bytes));
    for (const std::span<std::byte> bytes : PlanWindows(std::move(ranges), largest, host)) {
      windows_[memory][EndOf(bytes)] = {.bytes = bytes};
    }
  }
}

absl::StatusOr<std::vector<SlotSegment>> Registrar::Reach(Memory& memory,
                                                          std::span<std::byte> bytes,
                                                          uint64_t slot_offset) {
  const absl::MutexLock lock(&mutex_);
  Windows& windows = windows_[&memory];
  std::vector<SlotSegment> segments;
  while (!bytes.empty()) {
    const auto found = windows.upper_bound(bytes.data());
    const bool known = found != windows.end() && found->second.bytes.data() <= bytes.data();
    Window& window = known ? found->second
                           : buffers_.try_emplace(bytes.data(), Window{bytes, true}).first->second;
    ASSIGN_OR_RETURN(std::shared_ptr<ibv_mr> region, Acquire(memory, window));
    const size_t length = std::min<size_t>(bytes.size(), EndOf(window.bytes) - bytes.data());
    segments.push_back({bytes.first(length), slot_offset, region->lkey, region});
    bytes = bytes.subspan(length);
    slot_offset += length;
  }
  return segments;
}

absl::StatusOr<std::shared_ptr<ibv_mr>> Registrar::Acquire(Memory& memory, Window& window) {
  if (std::shared_ptr<ibv_mr> region = window.region.lock()) return region;
  RETURN_IF_ERROR(window.failure);
  absl::StatusOr<MemoryRegion> made = Register(memory, window);
  if (!made.ok() && !recent_.empty()) {
    recent_.clear();  // Locked memory or BAR1 may have run out.
    made = Register(memory, window);
  }
  if (!made.ok()) {
    if (!window.own) window.failure = made.status();
    return made.status();
  }
  std::shared_ptr<ibv_mr> region = *std::move(made);
  window.region = region;
  if (window.own) {
    kept_.push_back(region);
  } else {
    if (recent_.size() == kRecentWindows) recent_.pop_front();
    recent_.push_back(region);
  }
  return region;
}

absl::StatusOr<MemoryRegion> Registrar::Register(Memory& memory, const Window& window) {
  const int access = (written_ ? IBV_ACCESS_LOCAL_WRITE : 0) | IBV_ACCESS_RELAXED_ORDERING;
  if (window.own) return RegisterMemory(domain_, window.bytes, access);

  std::string why_not_dma_buf;
  if (!memory.on_host()) {
    absl::StatusOr<MemoryRegion> region = RegisterDmaBuf(domain_, memory, window.bytes, access);
    if (region.ok()) {
      registrations_.insert("dma-buf");
      return region;
    }
    why_not_dma_buf = absl::StrCat(region.status().message(), ", and ");
  }
  const absl::Status pinnable = memory.CheckPinnable(window.bytes, written_);
  absl::StatusOr<MemoryRegion> region =
      pinnable.ok() ? RegisterMemory(domain_, window.bytes, access) : pinnable;
  if (!region.ok()) return Error(Code::kUnavailable, why_not_dma_buf, region.status().message());
  registrations_.insert(memory.on_host() ? "host" : "peermem");
  return region;
}

std::set<std::string> Registrar::registrations() const {
  const absl::MutexLock lock(&mutex_);
  return registrations_;
}

}  // namespace ckptd::client
