// Copying checkpoints from one run to another, in any store.
#ifndef CKPTD_CLIENT_RUN_COPY_H_
#define CKPTD_CLIENT_RUN_COPY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/plan/report.h"
#include "client/run/run.h"

namespace ckptd::client {

struct CopyOptions {
  bool all = false;             // Every step of the run. Otherwise one:
  std::optional<int64_t> step;  // None: the latest.
  std::optional<int64_t> as;    // Its step in the destination. None: the same.
  bool overwrite = false;
  Progress progress;
};

struct Copied {
  Report report;  // Its step and id are the last checkpoint's, and its bytes those of all copied.
  std::vector<int64_t> steps;    // In the destination, as are the next.
  std::vector<int64_t> present;  // It had these already.
  std::vector<std::string> notes;
};

// Each checkpoint arrives whole or not at all, by ascending step. A conflict with the destination's
// steps is found before anything is copied. A damaged checkpoint, or a gap in an earlier copy,
// fails the copy only after the others have been copied.
absl::StatusOr<Copied> CopyCheckpoints(Run& from, Run& to, const CopyOptions& options);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_COPY_H_
