// Reading parts of a checkpoint into memory of their own, to be copied to their places later.
#ifndef CKPTD_CLIENT_RUN_REPLACEMENTS_H_
#define CKPTD_CLIENT_RUN_REPLACEMENTS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/plan/restore_plan.h"
#include "client/run/checkpoint.h"

namespace ckptd::client {

// For reads into one Memory. The reads' manifest, and the map, must outlive it.
class Replacements {
 public:
  Replacements(Memory& memory, MemoryMap& memories) : memory_(memory), memories_(memories) {}

  void Add(ShardRead read) { targets_.push_back(std::move(read)); }
  bool empty() const { return targets_.empty(); }

  // Into up to `spare` bytes of the GPU, and then into host memory.
  absl::Status Read(Checkpoint& checkpoint, uint64_t spare, const Progress& progress,
                    Report& report);
  // Copies them, and checks them in their places.
  absl::Status Apply() const;

  std::span<const ShardRead> targets() const { return targets_; }
  // After Read: for each target, as HashRegions gives them.
  std::span<const Digest> digests() const { return digests_; }

 private:
  Memory& memory_;
  MemoryMap& memories_;
  std::vector<ShardRead> targets_;
  RestorePlan copies_;  // One for each. Those on the GPU come first.
  std::vector<Digest> digests_;
  std::array<std::shared_ptr<std::byte>, 2> rooms_;  // On the GPU, and on the host.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_REPLACEMENTS_H_
