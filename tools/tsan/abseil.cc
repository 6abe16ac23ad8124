// Debian's Abseil is not built for ThreadSanitizer, which would take its locks for none. These take
// the place of its functions, call them, and tell the sanitizer what they did.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <cstring>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);

#define CKPTD_TEXT_OF(name) #name
#define CKPTD_TEXT(name) CKPTD_TEXT_OF(name)

namespace {

// `name` is mangled, and starts after the namespace.
void* Real(const char* name) {
  const char* space = CKPTD_TEXT(ABSL_OPTION_INLINE_NAMESPACE_NAME);
  return dlsym(RTLD_NEXT, ("_ZN4absl" + std::to_string(std::strlen(space)) + space + name).c_str());
}

// A mutex evaluates its waiters' conditions on any thread, at moments that only it knows to be
// safe.
template <typename Result, typename... Arguments>
Result Unwatched(void* function, Arguments... arguments) {
  struct Scope {
    Scope() { AnnotateIgnoreReadsBegin(__FILE__, __LINE__); }
    ~Scope() { AnnotateIgnoreReadsEnd(__FILE__, __LINE__); }
  } const scope;
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

struct AcquiredAtEnd {
  void* address;
  ~AcquiredAtEnd() { __tsan_acquire(address); }
};

}  // namespace

void absl::Mutex::Lock() {
  static void* const real = Real("5Mutex4LockEv");
  const AcquiredAtEnd acquired{this};
  Unwatched<void>(real, this);
}

void absl::Mutex::Unlock() {
  static void* const real = Real("5Mutex6UnlockEv");
  __tsan_release(this);
  Unwatched<void>(real, this);
}

void absl::Mutex::LockWhen(const Condition& cond) {
  Lock();
  Await(cond);
}

void absl::Mutex::Await(const Condition& cond) { AwaitWithTimeout(cond, InfiniteDuration()); }

bool absl::Mutex::AwaitWithTimeout(const Condition& cond, Duration timeout) {
  static void* const real = Real("5Mutex16AwaitWithTimeoutERKNS0_9ConditionENS0_8DurationE");
  __tsan_release(this);
  const AcquiredAtEnd acquired{this};
  return Unwatched<bool>(real, this, &cond, timeout);
}

void absl::ReleasableMutexLock::Release() { std::exchange(mu_, nullptr)->Unlock(); }

void absl::CondVar::Wait(Mutex* mu) {
  static void* const real = Real("7CondVar4WaitEPNS0_5MutexE");
  __tsan_release(mu);
  const AcquiredAtEnd acquired{mu};
  Unwatched<void>(real, this, mu);
}

void absl::Notification::Notify() {
  const MutexLock lock(&mutex_);
  notified_yet_ = true;
}

bool absl::Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  const MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(Condition(&HasBeenNotifiedInternal, &notified_yet_), timeout);
}

// Only gRPC's messages are parsed from a stream. Another thread has filled their buffers, and has
// handed them over where the sanitizer cannot see it.
#define CKPTD_PARSE \
  "_ZN6google8protobuf11MessageLite23ParseFromZeroCopyStreamEPNS0_2io19ZeroCopyInputStreamE"
extern "C" bool ParseUnwatched(void* message, void* stream) asm(CKPTD_PARSE);
bool ParseUnwatched(void* message, void* stream) {
  static void* const real = dlsym(RTLD_NEXT, CKPTD_PARSE);
  return Unwatched<bool>(real, message, stream);
}

// The libraries that are not built for it either: it sees their memory, and not their atomics.
// A stack ends at the first of them, so gRPC's use of Abseil shows as Abseil's.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:libgrpc.so\nrace:libgrpc++.so\nrace:libgpr.so\nrace:libupb.so\n"
         "race:libabsl_cord\nrace:libabsl_status\nrace:libabsl_strings\nrace:libabsl_time\n"
         "race:libabsl_random\nrace:libssl.so\nrace:libcrypto.so\n"
         "race:::Status::Unref\n";  // Its count is lowered inside libabsl_status.
}
