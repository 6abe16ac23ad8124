// What it costs a GPU's driver to export 2,000 allocations of 20 MiB as dma-bufs: separate ones,
// and adjacent mappings, each by itself and in the windows that the client makes. It needs no NIC.

#include <algorithm>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/memory/memory_map.h"
#include "client/rdma/windows.h"
#include "common/clock.h"
#include "common/limits.h"
#include "tests/support/checks.h"
#include "tests/support/gpu_kinds.h"

namespace ckptd::bench {
namespace {

using test::Must;
using Ranges = std::vector<std::span<std::byte>>;

constexpr size_t kCount = 2000;
constexpr size_t kEach = 20 * kMiB;

void Measure(const char* label, const Ranges& tensors, bool in_windows) {
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(tensors[0].data())).memory;
  std::vector<double> rounds;
  Ranges windows = tensors;
  for (int round = 0; round < 5; ++round) {
    const absl::Time start = SteadyNow();
    if (in_windows) windows = client::PlanWindows(memory, tensors, kGiB);
    for (const std::span<std::byte> window : windows) Must(memory.Export(window));
    rounds.push_back(absl::ToDoubleMilliseconds(SteadyNow() - start));
  }
  std::ranges::sort(rounds);
  absl::PrintF("%-34s%5d exports, %7.1f ms in all (%.1f to %.1f), %.3f ms each\n", label,
               windows.size(), rounds[2], rounds.front(), rounds.back(),
               rounds[2] / static_cast<double>(windows.size()));
}

void MeasureAll() {
  Ranges tensors;
  std::vector<std::unique_ptr<test::Buffer>> buffers;
  while (buffers.size() < kCount) {
    buffers.push_back(test::GpuKind("cudaMalloc").allocate(kEach));
    tensors.emplace_back(buffers.back()->data(), kEach);
  }
  Measure("separate allocations", tensors, true);
  buffers.clear();

  const auto mapped = test::MappedKind(kEach).allocate(kCount * kEach);
  for (size_t index = 0; index < kCount; ++index)
    tensors[index] = {mapped->data() + index * kEach, kEach};
  Measure("adjacent mappings, one by one", tensors, false);
  Measure("adjacent mappings, in windows", tensors, true);
}

}  // namespace
}  // namespace ckptd::bench

int main() try {
  ckptd::bench::MeasureAll();
  return 0;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "export_bench: %s\n", error.what());
  return 1;
}
