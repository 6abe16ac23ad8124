// The copies that let a save be captured before its bytes have been sent.
#ifndef CKPTD_CLIENT_RUN_CAPTURE_H_
#define CKPTD_CLIENT_RUN_CAPTURE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/memory/memory.h"
#include "client/memory/memory_ranges.h"
#include "client/plan/capture_plan.h"

namespace ckptd::client {

// Each is the library's choice unless it is set. ckpt.h describes them.
struct CaptureOptions {
  std::optional<uint64_t> gpu_budget;
  std::optional<uint64_t> host_budget;
  std::optional<uint64_t> gpu_headroom;
};

// A view's bytes, and where they are to be sent from.
struct CaptureSource {
  Memory* memory;
  Region region;
  bool must_copy = false;

  CopyTarget target = CopyTarget::kInPlace;
  Memory* copy_memory = nullptr;
  Region copy;
};

// What is left for a LateCopier.
struct LateBudgets {
  struct Gpu {
    Memory* memory;
    uint64_t bytes;
    CopyPlace place;
  };

  std::vector<Gpu> gpus;  // All that the state is on.
  bool host = false;
};

class Capture {
 public:
  // Fills in the sources' copies. They are made after the hashing, and checked against it, so
  // memory that changes meanwhile fails the save. `direct` says that a NIC may read GPU memory.
  absl::Status Start(std::span<CaptureSource* const> sources, const CaptureOptions& options,
                     bool direct, const std::function<CopyPlace(Memory& gpu)>& place_on,
                     Memory& host, void* stream);
  // Whether all copies were made within `limit`.
  absl::StatusOr<bool> Await(absl::Duration limit);

  const MemoryRanges& memory_ranges() const { return memory_ranges_; }
  // Set if the state is on a GPU, and the library has a budget to choose.
  const std::optional<LateBudgets>& late_budgets() const { return late_budgets_; }

 private:
  absl::Status Copy(std::span<CaptureSource* const> sources, CopyPlace place, Memory& host,
                    void* stream);

  std::vector<std::unique_ptr<Snapshot>> snapshots_;
  MemoryRanges memory_ranges_;
  std::optional<LateBudgets> late_budgets_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_CAPTURE_H_
