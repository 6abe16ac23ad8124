// The batches of one transfer, between the thread that plans them and the links that move them.
#ifndef CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_
#define CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/plan/batch.h"
#include "client/plan/coverage.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// Bounded, so that planning stays a little ahead of the links. Thread-safe.
class BatchQueue {
 public:
  struct Totals {
    uint64_t bytes = 0;
    uint64_t staged = 0;
    std::set<std::string> why_staged;
    std::set<std::string> damaged;  // What a CHECK found, by name.
    std::string damage;
    Coverage* coverage = nullptr;  // If set, it is told of every batch that is done.

    void NoteDone(const Batch& batch, uint64_t staged_bytes);
    void NoteStaged(const std::string& why);
    void NoteDamaged(const std::string& name, const std::string& cause);
  };
  static constexpr size_t kMaxWaiting = 256;
  // Gets each batch that is done, with what Done was told.
  using Listener = std::function<void(Batch batch, uint64_t staged, const std::string& why)>;

  explicit BatchQueue(std::unique_ptr<Event> stop, Listener listener = nullptr)
      : stop_(std::move(stop)), listener_(std::move(listener)) {}

  // If so, a batch that the server has wrong is done too, and it is for the listener to go on.
  bool relays() const { return listener_ != nullptr; }
  // Before the first batch: counts what earlier tries of the operation got done.
  void CarryOver(Totals totals);

  // Set once the transfer has failed or finished.
  const Event& stop() const { return *stop_; }
  // The first call decides the outcome.
  void Stop(const absl::Status& outcome);
  absl::Status outcome() const;

  // For the planner. Both return false if the time runs out or the transfer has stopped.
  bool AwaitRoom(absl::Duration limit);
  bool AwaitAllDone(absl::Duration limit);
  // Returns how many batches are not done.
  size_t Push(Batch batch);

  // For the links. A batch that is taken is then either done or put back.
  bool AwaitWork(absl::Duration limit);
  std::optional<Batch> Take();
  void PutBack(Batch batch);
  // Puts back a batch that the server is short of something for.
  void Defer(Batch batch, const absl::Status& why);
  // `staged` is how many of its bytes were, and `why` may be empty if that needs no reason.
  void Done(Batch batch, uint64_t staged, const std::string& why);
  void Damaged(const std::string& name, const std::string& cause);

  // Whether a direct transfer with this memory has been seen to fail where a staged one worked.
  bool Distrusts(const Memory* memory) const;
  uint64_t bytes_done() const { return bytes_done_; }
  absl::Time last_done() const;
  // Fails once batches have been deferred for this long, with none done.
  absl::Status CheckDeferred(absl::Duration limit) const;
  Totals totals() const;

 private:
  template <typename Ready>
  bool Await(const Ready& ready, absl::Duration limit);

  const std::unique_ptr<Event> stop_;
  const Listener listener_;
  std::atomic<uint64_t> bytes_done_ = 0;
  mutable absl::Mutex mutex_;
  absl::Status outcome_ ABSL_GUARDED_BY(mutex_);
  std::deque<Batch> waiting_ ABSL_GUARDED_BY(mutex_);
  size_t open_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_done_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time deferred_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Status why_deferred_ ABSL_GUARDED_BY(mutex_);
  std::set<const Memory*> distrusted_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_
