#include "server/store/packs/budget.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {

Charge& Charge::operator=(Charge&& other) noexcept {
  std::swap(budgets_, other.budgets_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

uint64_t Charge::room() const {
  uint64_t least = UINT64_MAX;
  for (const Budget* budget : budgets_) {
    least = std::min(least, budget->limit_ - std::min(budget->limit_, budget->used()));
  }
  return least;
}

absl::Status Charge::Add(uint64_t bytes) {
  for (auto at = budgets_.begin(); bytes > 0 && at != budgets_.end(); ++at) {
    Budget& budget = **at;
    uint64_t used = budget.used_;
    do {
      if (used <= budget.limit_ && bytes <= budget.limit_ - used) continue;
      for (auto taken = budgets_.begin(); taken != at; ++taken) (*taken)->used_ -= bytes;
      const bool passes = budget.contended_ && bytes_ + bytes <= budget.limit_;
      return Error(passes ? Code::kUnavailable : Code::kResourceExhausted, budget.what_, " is ",
                   FormatBytes(budget.limit_), ", and ", FormatBytes(bytes),
                   " more is needed with ", FormatBytes(used), " in use; ", budget.advice_);
    } while (!budget.used_.compare_exchange_weak(used, used + bytes));
  }
  bytes_ += bytes;
  return absl::OkStatus();
}

void Charge::Set(uint64_t bytes) {
  for (Budget* budget : budgets_) budget->used_ += bytes - bytes_;
  bytes_ = bytes;
}

Quotas::Quotas(const std::map<std::string, uint64_t>& by_prefix) {
  for (const auto& [prefix, limit] : by_prefix) {
    by_prefix_.try_emplace(prefix, "the quota of " + Quote(prefix.empty() ? "/" : prefix), limit,
                           "remove checkpoints or lower keep_last");
  }
}

Charge Quotas::For(const std::string& run) {
  std::vector<Budget*> budgets;
  for (auto& [prefix, budget] : by_prefix_) {
    if (Covers(prefix, run)) budgets.push_back(&budget);
  }
  return Charge(std::move(budgets));
}

}  // namespace ckptd::server
