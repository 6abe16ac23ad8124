#include "server/store/disk/thread_queue.h"

#include <deque>
#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/wait.h"

namespace ckptd::server {
namespace {

class ThreadQueue final : public IoQueue {
 public:
  explicit ThreadQueue(std::unique_ptr<Event> ready) : ready_(std::move(ready)) {}

  ~ThreadQueue() override {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Submit(Request request) override {
    if (threads_.size() < kSlotsPerLane) threads_.emplace_back([this] { Work(); });
    const absl::MutexLock lock(&mutex_);
    waiting_.push_back(std::move(request));
  }

  std::vector<Completion> Reap() override {
    const absl::MutexLock lock(&mutex_);
    if (!done_.empty()) ready_->Clear();
    return std::exchange(done_, {});
  }

  int fd() const override { return ready_->fd(); }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !waiting_.empty(); }

  std::optional<Request> Next() {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &ThreadQueue::HasNews));
    if (waiting_.empty()) return std::nullopt;
    Request request = std::move(waiting_.front());
    waiting_.pop_front();
    return request;
  }

  void Work() {
    while (const std::optional<Request> request = Next()) {
      absl::Status status = request->Run();
      const absl::MutexLock lock(&mutex_);
      done_.push_back({request->tag, std::move(status)});
      ready_->Set();
    }
  }

  std::unique_ptr<Event> ready_;
  absl::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Request> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Completion> done_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace

absl::StatusOr<std::unique_ptr<IoQueue>> NewThreadQueue() {
  ASSIGN_OR_RETURN(std::unique_ptr<Event> ready, Event::Create());
  return std::make_unique<ThreadQueue>(std::move(ready));
}

}  // namespace ckptd::server
