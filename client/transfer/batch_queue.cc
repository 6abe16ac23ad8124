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
namespace {

constexpr size_t kMaxReasons = 4;

}  // namespace

void BatchQueue::Totals::NoteDone(const Batch& batch, uint64_t staged_bytes) {
  if (coverage != nullptr) coverage->Add(batch.spans);
  bytes += batch.bytes;
  staged += staged_bytes;
}

void BatchQueue::Totals::NoteDamaged(const std::string& name, const std::string& cause) {
  damaged.insert(name);
  if (damage.empty()) damage = cause;
}

void BatchQueue::Totals::NoteStaged(const std::string& why) {
  if (!why.empty() && why_staged.size() < kMaxReasons) why_staged.insert(why);
}

void BatchQueue::CarryOver(Totals totals) {
  const absl::MutexLock lock(&mutex_);
  totals_ = std::move(totals);
  bytes_done_ = totals_.bytes;
}

void BatchQueue::Stop(const absl::Status& outcome) {
  const absl::MutexLock lock(&mutex_);
  if (stop_->is_set()) return;
  outcome_ = outcome;
  stop_->Set();
}

absl::Status BatchQueue::outcome() const {
  const absl::MutexLock lock(&mutex_);
  return outcome_;
}

template <typename Ready>
bool BatchQueue::Await(const Ready& ready, absl::Duration limit) {
  const auto over = [&] { return stop_->is_set() || ready(); };
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&over), limit) && !stop_->is_set();
}

bool BatchQueue::AwaitRoom(absl::Duration limit) {
  return Await([this] { return waiting_.size() < kMaxWaiting; }, limit);
}

bool BatchQueue::AwaitAllDone(absl::Duration limit) {
  return Await([this] { return open_ == 0; }, limit);
}

bool BatchQueue::AwaitWork(absl::Duration limit) {
  return Await([this] { return !waiting_.empty(); }, limit);
}

size_t BatchQueue::Push(Batch batch) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(batch));
  return ++open_;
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

void BatchQueue::Done(Batch batch, uint64_t staged, const std::string& why) {
  const absl::MutexLock lock(&mutex_);
  --open_;
  totals_.NoteDone(batch, staged);
  last_done_ = SteadyNow();
  deferred_since_ = absl::InfiniteFuture();
  bytes_done_ = totals_.bytes;
  totals_.NoteStaged(why);
  if (batch.must_stage) distrusted_.insert(batch.memory);
  if (relays()) listener_(std::move(batch), staged, why);
}

void BatchQueue::Damaged(const std::string& name, const std::string& cause) {
  const absl::MutexLock lock(&mutex_);
  totals_.NoteDamaged(name, cause);
}

bool BatchQueue::Distrusts(const Memory* memory) const {
  const absl::MutexLock lock(&mutex_);
  return distrusted_.contains(memory);
}

absl::Time BatchQueue::last_done() const {
  const absl::MutexLock lock(&mutex_);
  return last_done_;
}

BatchQueue::Totals BatchQueue::totals() const {
  const absl::MutexLock lock(&mutex_);
  return totals_;
}

}  // namespace ckptd::client
