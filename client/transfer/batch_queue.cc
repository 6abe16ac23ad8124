#include "client/transfer/batch_queue.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/clock.h"

namespace ckptd::client {

void BatchQueue::Stop(const absl::Status& outcome) {
  const absl::MutexLock lock(&mutex_);
  if (stop_->is_set()) return;
  stop_->Set();
  outcome_ = outcome;
  if (sole_ && !outcome.ok()) listener_(outcome);
}

void BatchQueue::ReportFailure() {
  const absl::MutexLock lock(&mutex_);
  if (!outcome_.ok()) listener_(outcome_);
}

void BatchQueue::Push(Batch batch) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(batch));
  ++open_;
}

size_t BatchQueue::open() const {
  const absl::MutexLock lock(&mutex_);
  return open_;
}

std::deque<Batch> BatchQueue::TakeUnanswered() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(waiting_, {});
}

bool BatchQueue::AwaitWork(absl::Duration limit) {
  const auto over = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stop_->is_set() || !waiting_.empty();
  };
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&over), limit) && !stop_->is_set();
}

std::optional<Batch> BatchQueue::Take() {
  const absl::MutexLock lock(&mutex_);
  if (waiting_.empty() || stop_->is_set()) return std::nullopt;
  Batch batch = std::move(waiting_.front());
  waiting_.pop_front();
  return batch;
}

void BatchQueue::PutBack(Batch batch) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_front(std::move(batch));
}

void BatchQueue::Defer(Batch batch, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_front(std::move(batch));
  deferred_since_ = std::min(deferred_since_, SteadyNow());
  why_deferred_ = why;
}

absl::Status BatchQueue::CheckDeferred(absl::Duration limit) const {
  const absl::MutexLock lock(&mutex_);
  return SteadyNow() - deferred_since_ > limit ? why_deferred_ : absl::OkStatus();
}

void BatchQueue::Done(Answered answered) {
  {
    const absl::MutexLock lock(&mutex_);
    --open_;
    last_done_ = SteadyNow();
    deferred_since_ = absl::InfiniteFuture();
    if (answered.batch.must_stage) distrusted_.insert(answered.batch.memory);
  }
  listener_(std::move(answered));
}

bool BatchQueue::Distrusts(const Memory* memory) const {
  const absl::MutexLock lock(&mutex_);
  return distrusted_.contains(memory);
}

absl::Time BatchQueue::last_done() const {
  const absl::MutexLock lock(&mutex_);
  return last_done_;
}

}  // namespace ckptd::client
