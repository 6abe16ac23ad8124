// Reading a checkpoint's differences into host memory, and applying them to the caller's.
#ifndef CKPTD_CLIENT_RUN_PATCHES_H_
#define CKPTD_CLIENT_RUN_PATCHES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/memory.h"
#include "client/plan/report.h"
#include "client/plan/restore_plan.h"
#include "client/run/checkpoint.h"

namespace ckptd::client {

// For reads into one Memory, which must outlive it.
class Patches {
 public:
  explicit Patches(Memory& memory) : memory_(memory) {}

  // The read's region is to get its shard's differences from this one on.
  void Add(const ShardRead& read, int first);

  // Either this, which takes little memory,
  absl::Status ReadAndApply(Checkpoint& checkpoint, const Progress& progress, Report& report) {
    return Read(checkpoint, progress, report, /*keep=*/false);
  }
  // or these. A second Apply undoes the first.
  absl::Status ReadAll(Checkpoint& checkpoint, const Progress& progress, Report& report) {
    return Read(checkpoint, progress, report, /*keep=*/true);
  }
  absl::Status Apply() const { return ApplyGets(0, gets_.size()); }

 private:
  // Segments that follow one another in a difference.
  struct Get {
    ShardRead stored;
    const ShardRead* target;
    const v1::Difference* difference;
    Range segments;
  };

  absl::Status Read(Checkpoint& checkpoint, const Progress& progress, Report& report, bool keep);
  // Gives the gets their places in the room. Returns the first of each window, and the end.
  absl::StatusOr<std::vector<size_t>> LayOut(Memory& host, bool keep, MemoryRanges& ranges);
  absl::Status ApplyGets(size_t begin, size_t end) const;

  Memory& memory_;
  std::vector<Get> gets_;
  std::shared_ptr<std::byte> room_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_PATCHES_H_
