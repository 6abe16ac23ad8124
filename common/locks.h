// Debian builds Abseil with its deadlock detector on, which puts one global lock inside every
// Mutex.
#ifndef CKPTD_COMMON_LOCKS_H_
#define CKPTD_COMMON_LOCKS_H_

#include "absl/synchronization/mutex.h"

namespace ckptd {

inline void StopCheckingLockOrder() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_LOCKS_H_
