// One node's part of a move: a session there, and a transfer on a thread of its own, so that a node
// that is silent holds up no other.
#ifndef CKPTD_CLIENT_TRANSFER_LEG_H_
#define CKPTD_CLIENT_TRANSFER_LEG_H_

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "client/transfer/node_transfer.h"
#include "common/status.h"

namespace ckptd::client {

// Once the destructor has returned, or `failed` has been called, nothing is in flight.
class Leg {
 public:
  using Failed = std::function<void(const absl::Status& why)>;

  // The relay's listener, and `failed`, are called from other threads.
  Leg(Context& context, ServerStub& node, v1::AttachRequest attach,
      const MemoryRanges& memory_ranges, NodeTransfer::Relay relay, Failed failed);
  ~Leg() { Close(); }

  // Does not wait.
  void Push(Batch batch);
  // Starts to end it.
  void Close();
  // Then waits, and says how the bytes moved.
  void Describe(Report& report);

 private:
  absl::Status Serve(Session& session, const MemoryRanges& memory_ranges,
                     NodeTransfer::Relay relay);

  Context& context_;
  absl::Mutex mutex_;
  std::deque<Batch> waiting_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> closed_ = false;
  Report report_;
  std::jthread thread_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_LEG_H_
