#include "client/rdma/windows.h"

#include <algorithm>
#include <utility>

namespace ckptd::client {

std::vector<std::span<std::byte>> CutIntoWindows(std::vector<std::span<std::byte>> ranges,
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

std::vector<std::span<std::byte>> PlanWindows(Memory& memory,
                                              std::vector<std::span<std::byte>> ranges,
                                              uint64_t largest) {
  std::ranges::sort(ranges, {}, [](std::span<std::byte> range) { return range.data(); });
  std::vector<std::span<std::byte>> joining;
  std::vector<std::span<std::byte>> apart;
  std::span<std::byte> last;
  for (const std::span<std::byte> range : ranges) {
    if (EndOf(range) <= EndOf(last)) continue;  // Asking the driver takes time.
    last = memory.Enclose(range);
    (memory.JoinsNeighbours(last) ? joining : apart).push_back(last);
  }
  std::vector<std::span<std::byte>> windows = CutIntoWindows(std::move(joining), largest, true);
  for (const std::span<std::byte> window : CutIntoWindows(std::move(apart), largest, false))
    windows.push_back(window);
  return windows;
}

}  // namespace ckptd::client
