#include "client/rdma/rail_memory.h"

#include <algorithm>

#include "common/clock.h"

namespace ckptd::client {

RailMemory& RailMemory::OfThisProcess() {
  static auto* const memory = new RailMemory();
  return *memory;
}

void RailMemory::NoteSilence(const Rail& rail, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  silent_.try_emplace(rail.Name(), Silent{why, SteadyNow(), SteadyNow()});
}

void RailMemory::NoteAnswer(const Rail& rail) {
  const absl::MutexLock lock(&mutex_);
  silent_.erase(rail.Name());
}

absl::Status RailMemory::silence(const Rail& rail) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = silent_.find(rail.Name());
  return found == silent_.end() ? absl::OkStatus() : found->second.why;
}

bool RailMemory::TakeRetry(const Rail& rail) {
  const absl::MutexLock lock(&mutex_);
  const auto found = silent_.find(rail.Name());
  const absl::Time now = SteadyNow();
  if (found == silent_.end() || now < found->second.next_try) return false;
  found->second.next_try = now + std::min(now - found->second.since, absl::Minutes(5));
  return true;
}

void RailMemory::NoteBroken(const Rail& rail, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  Broken& broken = broken_[rail.Name()];
  broken.why = why;
  broken.until = SteadyNow() + (broken.pause *= 2);
}

absl::Status RailMemory::breakage(const Rail& rail) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = broken_.find(rail.Name());
  const bool holds = found != broken_.end() && SteadyNow() < found->second.until;
  return holds ? found->second.why : absl::OkStatus();
}

std::optional<ibv_sa_path_rec> RailMemory::path(const Rail& rail) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = paths_.find(rail.Name());
  return found == paths_.end() ? std::nullopt : std::optional(found->second);
}

void RailMemory::SetPath(const Rail& rail, const std::optional<ibv_sa_path_rec>& path) {
  const absl::MutexLock lock(&mutex_);
  paths_.erase(rail.Name());
  if (path) paths_.emplace(rail.Name(), *path);
}

}  // namespace ckptd::client
