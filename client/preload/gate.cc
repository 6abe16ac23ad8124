#include "client/preload/gate.h"

#include <dlfcn.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>
#include <thread>

namespace ckptd::preload {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;

// The mark is a thread's name, since the kernel hands that on to the threads that it starts.
constexpr char kExemptName[] = "ckpt-suspend";

[[gnu::tls_model("initial-exec")]] constinit thread_local int calls_deep = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool let_through = false;

bool IsExempt() {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  return std::string_view(name.data()) == kExemptName;
}

bool WasCalledByLoader() {
  bool found = false;
  const auto examine = [](_Unwind_Context* frame, void* result) {
    dl_find_object object{};
    if (_dl_find_object(std::bit_cast<void*>(_Unwind_GetIP(frame)), &object) != 0 ||
        std::bit_cast<uintptr_t>(object.dlfo_map_start) != getauxval(AT_BASE)) {
      return _URC_NO_REASON;
    }
    *static_cast<bool*>(result) = true;
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(examine, &found);
  return found;
}

}  // namespace

Gate::Pass::Pass(Gate& gate, CallKind kind) : gate_(gate) {
  if (calls_deep++ > 0) return;
  do {
    ++gate_.inside_;
    programs_ = counted_ = !gate_.closed_;
    if (counted_) return;
    --gate_.inside_;
    programs_ = !IsExempt();
  } while (programs_ && gate_.AwaitOpen(kind));
  let_through = programs_;
}

Gate::Pass::~Pass() {
  --calls_deep;
  if (counted_) {
    --gate_.inside_;
  } else if (programs_) {
    let_through = false;
  }
}

bool Gate::WasLetThrough() { return let_through; }

void Gate::ExemptThisThread() { prctl(PR_SET_NAME, kExemptName); }

bool Gate::AwaitOpen(CallKind kind) {
  const bool in_loader = WasCalledByLoader();
  std::unique_lock lock(mutex_);
  if (closed_ && in_loader && (kind != CallKind::kMayTouchMemory || !sealed_)) {
    spoilt_ |= kind == CallKind::kMayTouchMemory;
    return false;
  }
  opened_.wait(lock, [this] { return !closed_; });
  return true;
}

bool Gate::Seal() {
  const std::lock_guard lock(mutex_);
  sealed_ = !spoilt_;
  return sealed_;
}

void Gate::Update() {
  closed_ = wanted_closed_ && captures_.empty();
  if (!closed_) opened_.notify_all();
}

bool Gate::TryToClose(Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(100us)) {
    const std::lock_guard lock(mutex_);
    wanted_closed_ = true;
    Update();
    if (closed_ && inside_ == 0) return true;
    if (Clock::now() >= deadline) return false;
  }
}

Program::Stopped Gate::Close(std::chrono::milliseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  // A call may be waiting for one that the gate holds up, so it opens now and then.
  for (auto patience = 250ms; !TryToClose(std::min(deadline, Clock::now() + patience));
       patience *= 2) {
    Open();
    if (Clock::now() >= deadline)
      return capturing() ? Program::Stopped::kCapturing : Program::Stopped::kInCall;
    std::this_thread::sleep_for(10ms);
  }
  return Program::Stopped::kYes;
}

void Gate::Open() {
  const std::lock_guard lock(mutex_);
  wanted_closed_ = sealed_ = spoilt_ = false;
  Update();
}

void Gate::CaptureBegan(uintptr_t stream) {
  const std::lock_guard lock(mutex_);
  captures_.insert(stream);
  Update();
}

void Gate::CaptureEnded(uintptr_t stream) {
  const std::lock_guard lock(mutex_);
  captures_.erase(stream);
  Update();
}

bool Gate::capturing() {
  const std::lock_guard lock(mutex_);
  return !captures_.empty();
}

}  // namespace ckptd::preload
