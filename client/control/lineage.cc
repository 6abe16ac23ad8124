#include "client/control/lineage.h"

namespace ckptd::client {

void Lineage::FoundEmpty() {
  const absl::MutexLock lock(&mutex_);
  known_ = true;
}

void Lineage::Restored(int64_t step, const std::string& id) {
  return must_resume_ ? Saved(step, id) : MayHaveSaved(step, id);
}

void Lineage::MayHaveSaved(int64_t step, const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  known_ = true;
  own_.emplace(step, id);
  if (own_.size() > kMostRemembered) own_.erase(own_.begin());
}

void Lineage::Saved(int64_t step, const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  known_ = true;
  own_ = {{step, id}};
}

void Lineage::Removed(std::optional<int64_t> step) {
  const absl::MutexLock lock(&mutex_);
  const size_t gone =
      std::erase_if(own_, [&](const auto& one) { return one.first == step.value_or(one.first); });
  // The job has chosen to go on from whatever is left.
  if (step && gone > 0 && (own_.empty() || own_.rbegin()->first < *step)) known_ = false;
}

void Lineage::Rewound(int64_t step) {
  const absl::MutexLock lock(&mutex_);
  const size_t gone = std::erase_if(own_, [&](const auto& one) { return one.first > step; });
  if (gone > 0 && !must_resume_ && (own_.empty() || own_.rbegin()->first < step)) known_ = false;
}

std::optional<v1::Parents> Lineage::parents() const {
  const absl::MutexLock lock(&mutex_);
  if (!known_) return std::nullopt;
  v1::Parents parents;
  for (const auto& [step, id] : own_) parents.add_ids(id);
  return parents;
}

}  // namespace ckptd::client
