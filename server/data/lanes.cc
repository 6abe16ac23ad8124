#include "server/data/lanes.h"

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/pages.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::server {

absl::StatusOr<std::unique_ptr<Lanes>> Lanes::Start(Disk& disk, const Options& options) {
  std::unique_ptr<Lanes> lanes(new Lanes());
  ASSIGN_OR_RETURN(lanes->stop_, Event::Create());
  lanes->limits_ = {.turn = options.turn, .patience = {options.patience, lanes->stop_.get()}};
  for (size_t lane = 0; lane < options.count; ++lane) {
    ASSIGN_OR_RETURN(Pages slots, Pages::Allocate(kSlotsPerLane * kSlotBytes));
    ASSIGN_OR_RETURN(std::unique_ptr<IoQueue> queue, disk.NewQueue());
    lanes->threads_.emplace_back([self = lanes.get(), lane, slots = std::move(slots),
                                  queue = std::move(queue)] { self->Work(lane, slots, *queue); });
  }
  return lanes;
}

Lanes::~Lanes() {
  const absl::MutexLock lock(&mutex_);
  if (stop_ != nullptr) stop_->Set();
}

void Lanes::Enqueue(std::unique_ptr<Link> link, std::weak_ptr<const Grant> grant) {
  if (const auto live = grant.lock()) ++live->waiting_links;
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back({std::move(link), std::move(grant)});
}

Lanes::Waiting Lanes::Next(size_t lane) {
  const absl::MutexLock lock(&mutex_);
  idle_.insert(lane);
  const auto ready = [&] {
    return stop_->is_set() || (!waiting_.empty() && *idle_.begin() == lane);
  };
  mutex_.Await(absl::Condition(&ready));
  idle_.erase(lane);
  if (stop_->is_set()) return {};
  Waiting next = std::move(waiting_.front());
  waiting_.pop_front();
  return next;
}

void Lanes::Work(size_t lane, const Pages& slots, IoQueue& queue) {
  const auto others_wait = [this] {
    const absl::MutexLock lock(&mutex_);
    return waiting_.size() > idle_.size();
  };
  for (Waiting next = Next(lane); next.link != nullptr; next = Next(lane)) {
    ++turns_;
    if (const auto live = next.grant.lock()) --live->waiting_links;
    const absl::Status ended =
        Turn(std::move(next.link), next.grant, slots.bytes(), queue, limits_).Serve(others_wait);
    if (absl::IsInvalidArgument(ended) || absl::IsInternal(ended)) {
      Log(Level::kWarning, "closed a link: ", ended.message());
    }
  }
}

}  // namespace ckptd::server
