#include "client/core/exit_guard.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

struct Guard {
  const pid_t process = getpid();
  absl::Mutex mutex;
  std::set<std::shared_ptr<Save>> saves ABSL_GUARDED_BY(mutex);
};

void AtExit();

// Made at the first save. Exit handlers run in reverse, so this one runs while the CUDA runtime,
// and the static objects that a save may read, are still there.
Guard& TheGuard() {
  static Guard* const guard = [] {
    std::atexit(AtExit);
    return new Guard();
  }();
  return *guard;
}

void AtExit() {
  Guard& guard = TheGuard();
  if (guard.process != getpid()) return;
  bool failed = false;
  const absl::MutexLock lock(&guard.mutex);
  for (const std::shared_ptr<Save>& save : guard.saves) {
    const absl::Status failure = save->TakeUnseenFailure();
    if (failure.ok()) continue;
    absl::FPrintF(stderr, "ckpt: the last save failed: %s\n", Printable(failure.message()));
    failed = true;
  }
  if (!failed) return;
  std::fflush(nullptr);
  std::_Exit(1);
}

}  // namespace

void AwaitAtExit(std::shared_ptr<Save> save) {
  const absl::MutexLock lock(&TheGuard().mutex);
  TheGuard().saves.insert(std::move(save));
}

void ForgetAtExit(const std::shared_ptr<Save>& save) {
  const absl::MutexLock lock(&TheGuard().mutex);
  TheGuard().saves.erase(save);
}

}  // namespace ckptd::client
