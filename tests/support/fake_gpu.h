// A GPU that is a memfd. Its device pointers are PROT_NONE, so any touch by the CPU crashes; its
// dma-bufs are the memfd. Linking this replaces the verbs calls that register such memory, which
// Soft-RoCE lacks, with ones that register the memfd's pages under the same iova.
#ifndef CKPTD_TESTS_SUPPORT_FAKE_GPU_H_
#define CKPTD_TESTS_SUPPORT_FAKE_GPU_H_

#include <atomic>
#include <cstdint>

#include "tests/support/buffer.h"

namespace ckptd::test {

// Set these while no operation runs.
struct FakeGpu {
  bool dma_buf = true;
  bool peermem = false;
  bool misroutes = false;         // Registration works, and the NIC then reaches other memory.
  int registrations_left = -1;    // Before BAR1 is full. Negative: no limit.
  uint64_t max_region_bytes = 0;  // What the NIC claims. 0: the truth.
  uint64_t spare_bytes = 0;       // What it says is spare,
  bool full = false;              // and whether an allocation fails all the same.
  bool native_gds = false;        // Otherwise its files are in compatibility mode.
  bool files_fail = false;
  bool failures_overlap = false;  // Each waits, for up to a second, until the next has begun.

  std::atomic<uint64_t> bytes_copied = 0;  // To or from the host.
  std::atomic<int> live_regions = 0;       // Of any memory.

  void Reset();
};

FakeGpu& TheFakeGpu();

// Call it before the run is opened. Allocations start off a page boundary, as small ones do.
MemoryKind FakeGpuKind();

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FAKE_GPU_H_
