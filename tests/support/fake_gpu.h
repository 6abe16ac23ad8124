// A GPU that is a memfd. Its device pointers are PROT_NONE, so any touch by the CPU crashes; its
// dma-bufs are the memfd. Linking this replaces the verbs calls that register such memory, which
// Soft-RoCE lacks, with ones that register the memfd's pages under the same iova.
#ifndef CKPTD_TESTS_SUPPORT_FAKE_GPU_H_
#define CKPTD_TESTS_SUPPORT_FAKE_GPU_H_

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/time/time.h"
#include "common/limits.h"
#include "tests/support/buffer.h"

namespace ckptd::test {

// Set these while no operation runs.
struct FakeGpuSettings {
  bool dma_buf = true;
  bool nic_takes_dma_buf = true;
  bool exports_neighbours = true;  // Adjacent mappings, as one dma-buf.
  bool peermem = false;            // It takes one allocation at a time, and none of a pool.
  bool misroutes = false;          // Registration works, and the NIC then reaches other memory.
  uint64_t bar1_bytes = UINT64_MAX;
  uint64_t budget = 8 * kGiB;        // What it says may be registered.
  absl::Duration registration_time;  // The driver makes one at a time.
  uint64_t max_region_bytes = 0;     // What the NIC claims. 0: the truth.
  uint64_t spare_bytes = 0;          // What it says is spare,
  bool full = false;                 // and whether an allocation fails all the same.
  bool native_gds = false;           // Otherwise its files are in compatibility mode.
  bool files_fail = false;
  bool failures_overlap = false;  // Each waits, for up to a second, until the next has begun.
  bool hashes = true;             // Otherwise every digest is 0, and no byte is read.
  std::function<void()> before_differences;  // Of each call that encodes or applies some.
};

struct FakeGpu : FakeGpuSettings {
  std::atomic<uint64_t> bytes_copied = 0;  // To or from the host.
  std::atomic<int> live_regions = 0;       // Of any memory.
  std::atomic<int> registrations = 0;      // Of its own memory.
  std::atomic<uint64_t> most_bar1_used = 0;

  void Reset();
};

// The calls that those replacements end in. At first they are libibverbs'.
struct VerbsBelow {
  ibv_mr* (*reg_mr)(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access);
  int (*dereg_mr)(ibv_mr* mr);
  int (*query_device)(ibv_context* context, ibv_device_attr* attributes);
};
VerbsBelow& TheVerbsBelow();

FakeGpu& TheFakeGpu();

// Call it before the run is opened. Allocations start off a page boundary, as small ones do.
MemoryKind FakeGpuKind();
// As PyTorch's expandable segments are: each buffer is adjacent mappings of this size.
MemoryKind FakeMappedKind(size_t mapping_bytes);

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FAKE_GPU_H_
