// Pausing before another try. Every loop that waits for trouble to pass takes its pauses from here.
#ifndef CKPTD_COMMON_BACKOFF_H_
#define CKPTD_COMMON_BACKOFF_H_

#include <functional>

#include "absl/time/time.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd {

// The first pause is none. Those after it double, from `first` up to `longest`. Not thread-safe.
class Backoff {
 public:
  struct Options {
    absl::Duration first;
    absl::Duration longest;
    bool jitter = false;  // Each is a random part of that, for rivals that would collide again.
  };

  explicit Backoff(Options options) : options_(options) {}

  // For a caller that does the waiting itself.
  absl::Duration Next();
  // Waits for Next, and calls `cancel_check`, which may be null, meanwhile and afterwards.
  absl::Status Pause(const CancelCheck& cancel_check = {});
  void Reset() { next_ = absl::ZeroDuration(); }

 private:
  Options options_;
  absl::Duration next_;
};

// Repeats `attempt`, after a pause, for as long as it fails and `again` says so. Returns its last
// outcome.
absl::Status Retry(Backoff::Options pauses, const std::function<absl::Status()>& attempt,
                   const std::function<bool(const absl::Status& failure)>& again);

}  // namespace ckptd

#endif  // CKPTD_COMMON_BACKOFF_H_
