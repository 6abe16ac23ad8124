#include "client/preload/gate.h"

#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <thread>

namespace ckptd::preload {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;

// The mark is a thread's name, since the kernel hands that on to the threads that it starts.
constexpr char kExemptName[] = "ckpt-suspend";

[[gnu::tls_model("initial-exec")]] constinit thread_local int calls_deep = 0;

}  // namespace

Gate::Pass::Pass(Gate& gate) : gate_(gate) {
  if (calls_deep++ > 0) return;
  do {
    ++gate_.inside_;
    counted_ = !gate_.closed_;
    if (!counted_) --gate_.inside_;
  } while (!counted_ && gate_.AwaitOpen());
}

Gate::Pass::~Pass() {
  --calls_deep;
  if (counted_) --gate_.inside_;
}

void Gate::ExemptThisThread() { prctl(PR_SET_NAME, kExemptName); }

bool Gate::AwaitOpen() {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  if (std::string_view(name.data()) == kExemptName) return false;
  std::unique_lock lock(mutex_);
  opened_.wait(lock, [this] { return !closed_; });
  return true;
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
  wanted_closed_ = false;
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
