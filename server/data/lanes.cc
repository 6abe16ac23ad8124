#include "server/data/lanes.h"

#include <sched.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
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

namespace {

// A session with more than its share of the lanes gives one up after only this long.
constexpr absl::Duration kShortTurn = absl::Milliseconds(50);

int LanesOf(const std::weak_ptr<const Grant>& grant) {
  const std::shared_ptr<const Grant> live = grant.lock();
  return live == nullptr ? 0 : live->lanes.load();
}

// Within the cores that the process was given. Memory that the thread touches first is then near.
void StayOn(const std::vector<int>& cpus) {
  cpu_set_t allowed;
  cpu_set_t wanted;
  CPU_ZERO(&wanted);
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  for (const int cpu : cpus) CPU_SET(cpu, &wanted);
  CPU_AND(&wanted, &wanted, &allowed);
  if (CPU_COUNT(&wanted) > 0) sched_setaffinity(0, sizeof(wanted), &wanted);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Lanes>> Lanes::Start(Disk& disk, const Options& options) {
  std::unique_ptr<Lanes> lanes(new Lanes(options.events));
  ASSIGN_OR_RETURN(lanes->stop_, Event::Create());
  lanes->turn_ = options.turn;
  lanes->limits_ = {options.limits, lanes->stop_.get()};
  for (size_t index = 0; index < options.count; ++index) {
    ASSIGN_OR_RETURN(Pages slots, Pages::Allocate(kLaneBytes));
    ASSIGN_OR_RETURN(std::unique_ptr<IoQueue> queue, disk.NewQueue());
    const absl::MutexLock lock(&lanes->mutex_);
    Lane& lane = lanes->lanes_.emplace_back();
    if (options.nodes.size() > 1) lane.cpus = options.nodes[index % options.nodes.size()];
    lanes->threads_.emplace_back([self = lanes.get(), &lane,
                                  slots = std::make_shared<const Pages>(std::move(slots)),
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
  HandOut();
}

size_t Lanes::busy() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::count(lanes_, false, &Lane::idle);
}

size_t Lanes::waiting() {
  const absl::MutexLock lock(&mutex_);
  return waiting_.size();
}

std::pair<std::deque<Lanes::Waiting>::iterator, int> Lanes::Neediest() {
  std::pair best(waiting_.begin(), LanesOf(waiting_.front().grant));
  for (auto at = best.first; at != waiting_.end() && best.second > 0; ++at) {
    if (const int lanes = LanesOf(at->grant); lanes < best.second) best = {at, lanes};
  }
  return best;
}

void Lanes::HandOut() {
  while (!waiting_.empty() && std::ranges::any_of(lanes_, &Lane::idle)) {
    const auto chosen = Neediest().first;
    const int cpu = chosen->link->near_cpu().value_or(-1);
    // The lowest goes first, so that a quiet server touches few slots.
    Lane& lane = *std::ranges::min_element(lanes_, {}, [cpu](const Lane& one) {
      return std::pair(!one.idle, std::ranges::count(one.cpus, cpu) == 0);
    });
    ++turns_;
    if (const auto live = chosen->grant.lock()) {
      --live->waiting_links;
      ++live->lanes;
    }
    lane.idle = false;
    lane.next = std::move(*chosen);
    waiting_.erase(chosen);
  }
}

bool Lanes::IsWanted(const std::weak_ptr<const Grant>& holder, absl::Duration held) {
  if (held < std::min(turn_, kShortTurn)) return false;
  const int lanes = LanesOf(holder);
  if (held < turn_ && lanes < 2) return false;
  const absl::MutexLock lock(&mutex_);
  return !waiting_.empty() && (held >= turn_ || Neediest().second + 1 < lanes);
}

Lanes::Waiting Lanes::Next(Lane& lane) {
  const absl::MutexLock lock(&mutex_);
  lane.idle = lane.next.link == nullptr;
  HandOut();
  const auto ready = [&] { return stop_->is_set() || !lane.idle; };
  mutex_.Await(absl::Condition(&ready));
  return stop_->is_set() ? Waiting() : std::exchange(lane.next, {});
}

void Lanes::Work(Lane& lane, const std::shared_ptr<const Pages>& slots, IoQueue& queue) {
  StayOn(lane.cpus);
  std::optional<std::string> owner;  // Of what is in the slots.
  for (Waiting next = Next(lane); next.link != nullptr; next = Next(lane)) {
    // Over rdma the client can read all of them, and by a put's digests it could test a guess.
    if (const auto live = next.grant.lock(); live != nullptr && !next.link->local()) {
      if (owner && owner != live->owner) std::ranges::fill(slots->bytes(), std::byte{0});
      owner = live->owner;
    }
    const absl::Status ended =
        LinkHandler(std::move(next.link), next.grant, slots, queue, limits_, events_)
            .Serve([&](absl::Duration held) { return IsWanted(next.grant, held); },
                   [this] { return waiting() > 0; });
    if (const auto live = next.grant.lock()) --live->lanes;
    if (absl::IsInvalidArgument(ended) || absl::IsInternal(ended)) {
      Log(Level::kWarning, "closed a link: ", ended.message());
    }
  }
}

}  // namespace ckptd::server
