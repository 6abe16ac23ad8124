// What a call passes on its way into the driver.
#ifndef CKPTD_CLIENT_PRELOAD_GATE_H_
#define CKPTD_CLIENT_PRELOAD_GATE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <set>

#include "client/preload/interface.h"

namespace ckptd::preload {

enum class CallKind : uint8_t { kUngated, kLeavesMemoryAlone, kMayTouchMemory };

// It is never closed while a graph is being captured. Thread-safe.
//
// A suspend and a resume need the loader's lock, which a thread has while it runs a library's
// constructors or destructors. So such a thread passes a closed gate. If its call may touch memory,
// that spoils the suspend, and once the gate is sealed it has to wait after all.
class Gate {
 public:
  // One call. It waits while the gate is closed.
  class Pass {
   public:
    Pass(Gate& gate, CallKind kind);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    // False within another call, and for the threads of a suspend.
    bool is_the_programs() const { return programs_; }

   private:
    Gate& gate_;
    bool counted_ = false;
    bool programs_ = false;
  };

  // This thread, and those that it starts, will pass a closed gate.
  static void ExemptThisThread();

  // Waits for the calls that are under way. Unless that ends in time, it is open again.
  Program::Stopped Close(std::chrono::milliseconds limit);
  // Returns false if the suspend has been spoilt.
  bool Seal();
  void Open();

  // Within a Pass.
  // Whether the loader's lock got this call past the closed gate, so that no suspend waits for it.
  static bool WasLetThrough();
  void CaptureBegan(uintptr_t stream);
  void CaptureEnded(uintptr_t stream);
  bool capturing();

 private:
  using Clock = std::chrono::steady_clock;

  // Returns false, and does not wait, if the call may pass as it is.
  bool AwaitOpen(CallKind kind);
  bool TryToClose(Clock::time_point deadline);
  // With the lock.
  void Update();

  std::atomic<int> inside_ = 0;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::condition_variable opened_;
  bool wanted_closed_ = false;
  bool sealed_ = false;
  bool spoilt_ = false;
  std::set<uintptr_t> captures_;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_GATE_H_
