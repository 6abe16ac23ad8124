// Time for leases and deadlines. It never jumps with the calendar, and tests can replace it.
#ifndef CKPTD_COMMON_CLOCK_H_
#define CKPTD_COMMON_CLOCK_H_

#include <chrono>
#include <functional>

#include "absl/time/time.h"

namespace ckptd {

// Only differences between its values mean anything.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

using Clock = std::function<absl::Time()>;

}  // namespace ckptd

#endif  // CKPTD_COMMON_CLOCK_H_
