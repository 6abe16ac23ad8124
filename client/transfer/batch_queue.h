// The batches for one node, between the thread that plans them and the links that move them.
#ifndef CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_
#define CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_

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
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// Thread-safe.
class BatchQueue {
 public:
  // The node has answered it. Its reply may say that the node has some pieces wrong.
  struct Answered {
    Batch batch;
    uint64_t staged = 0;     // How many of its bytes were.
    std::string why_staged;  // May be empty, if that needs no reason.
  };
  // Gets each batch that is answered, and the failure if there is one, on any thread. It must not
  // wait.
  using Listener = std::function<void(absl::StatusOr<Answered> event)>;

  // `sole` says that no other node has work to give the links, or could stand in for this one.
  BatchQueue(std::unique_ptr<Event> stop, bool sole, Listener listener)
      : stop_(std::move(stop)), sole_(sole), listener_(std::move(listener)) {}

  bool sole() const { return sole_; }

  // Set once the transfer has failed or finished.
  const Event& stop() const { return *stop_; }
  // Only the first call counts. A sole node's failure is reported at once.
  void Stop(const absl::Status& outcome);
  // For any other node, once its links are gone and its batches can go elsewhere.
  void ReportFailure();

  void Push(Batch batch);
  // How many batches are not done.
  size_t open() const;
  // Once no link is left.
  std::deque<Batch> TakeUnanswered();

  // For the links. A batch that is taken is then either done or put back.
  bool AwaitWork(absl::Duration limit);
  std::optional<Batch> Take();
  void PutBack(Batch batch);
  // Puts back a batch that the server is short of something for.
  void Defer(Batch batch, const absl::Status& why);
  void Done(Answered answered);

  // Whether a direct transfer with this memory has been seen to fail where a staged one worked.
  bool Distrusts(const Memory* memory) const;

  absl::Time last_done() const;
  // Fails once batches have been deferred for this long, with none done.
  absl::Status CheckDeferred(absl::Duration limit) const;

 private:
  const std::unique_ptr<Event> stop_;
  const bool sole_;
  const Listener listener_;
  mutable absl::Mutex mutex_;
  absl::Status outcome_ ABSL_GUARDED_BY(mutex_);
  std::deque<Batch> waiting_ ABSL_GUARDED_BY(mutex_);
  size_t open_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_done_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time deferred_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Status why_deferred_ ABSL_GUARDED_BY(mutex_);
  std::set<const Memory*> distrusted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_BATCH_QUEUE_H_
