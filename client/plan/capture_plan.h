// Which of a save's views are copied at the call, and where to. Plain values in and out.
#ifndef CKPTD_CLIENT_PLAN_CAPTURE_PLAN_H_
#define CKPTD_CLIENT_PLAN_CAPTURE_PLAN_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/limits.h"

namespace ckptd::client {

inline constexpr uint64_t kDefaultHostBudget = 256 * kMiB;

enum class CopyTarget { kInPlace, kGpu, kHost };

struct Candidate {
  uint64_t bytes;
  std::optional<size_t> gpu;  // An index into Budgets::gpus. None: it is on the host.
  bool must_copy = false;
};

struct Budgets {
  std::vector<uint64_t> gpus;
  // None: up to the default, and only if that leaves nothing in place. A copy that ends no wait is
  // not worth its time. Neither is one of a state that is all on the host,
  std::optional<uint64_t> host;
  bool direct = false;  // nor one of GPU memory that a NIC can read.
};

// What must be copied goes first, and to the host beyond its budget if no GPU has room.
std::vector<CopyTarget> PlanCapture(std::span<const Candidate> candidates, Budgets budgets);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_CAPTURE_PLAN_H_
