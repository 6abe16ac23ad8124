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

// It is never closed while a graph is being captured. Thread-safe.
class Gate {
 public:
  // One call. It waits while the gate is closed.
  class Pass {
   public:
    explicit Pass(Gate& gate);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    // False within another call, and for the threads of a suspend.
    bool is_the_programs() const { return counted_; }

   private:
    Gate& gate_;
    bool counted_ = false;
  };

  // This thread, and those that it starts, will pass a closed gate.
  static void ExemptThisThread();

  // Waits for the calls that are under way. Unless that ends in time, it is open again.
  Program::Stopped Close(std::chrono::milliseconds limit);
  void Open();

  // Within a Pass.
  void CaptureBegan(uintptr_t stream);
  void CaptureEnded(uintptr_t stream);
  bool capturing();

 private:
  using Clock = std::chrono::steady_clock;

  // Returns false, and does not wait, for an exempt thread.
  bool AwaitOpen();
  bool TryToClose(Clock::time_point deadline);
  // With the lock.
  void Update();

  std::atomic<int> inside_ = 0;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::condition_variable opened_;
  bool wanted_closed_ = false;
  std::set<uintptr_t> captures_;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_GATE_H_
