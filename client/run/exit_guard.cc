#include "client/run/exit_guard.h"

#include <openssl/crypto.h>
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
  bool registered ABSL_GUARDED_BY(mutex) = false;  // AtExit is yet to run.
};

Guard& TheGuard() {
  static Guard* const guard = new Guard();
  return *guard;
}

void AtExit() {
  Guard& guard = TheGuard();
  if (guard.process != getpid()) return;
  bool failed = false;
  const absl::MutexLock lock(&guard.mutex);
  guard.registered = false;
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

void KeepLibrariesThroughExit() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

void AwaitAtExit(std::shared_ptr<Save> save) {
  Guard& guard = TheGuard();
  const absl::MutexLock lock(&guard.mutex);
  guard.saves.insert(std::move(save));
  if (std::exchange(guard.registered, true)) return;
  // Exit handlers run in reverse. Registered at the first save, this one runs while the CUDA
  // runtime, and the static objects that a save may read, are still there. A handler that runs
  // after it may start a save too, and then it is registered again.
  std::atexit(AtExit);
  std::at_quick_exit(AtExit);
}

void ForgetAtExit(const std::shared_ptr<Save>& save) {
  const absl::MutexLock lock(&TheGuard().mutex);
  TheGuard().saves.erase(save);
}

}  // namespace ckptd::client
