// Limits on bytes, and who has taken how much of them: the runs' quotas, and the sessions' memory.
#ifndef CKPTD_SERVER_STORE_PACKS_BUDGET_H_
#define CKPTD_SERVER_STORE_PACKS_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace ckptd::server {

// It must outlive its charges. Thread-safe.
class Budget {
 public:
  // A refusal reads "WHAT is LIMIT, and ...; ADVICE".
  Budget(std::string what, uint64_t limit, std::string advice)
      : what_(std::move(what)), limit_(limit), advice_(std::move(advice)) {}

  uint64_t limit() const { return limit_; }
  uint64_t used() const { return used_; }
  // While several users share it who each give their bytes back soon, a refusal may pass.
  void SetContended(bool contended) { contended_ = contended; }

 private:
  friend class Charge;

  const std::string what_;
  const uint64_t limit_;
  const std::string advice_;
  std::atomic<uint64_t> used_ = 0;
  std::atomic<bool> contended_ = false;
};

// Bytes that count against some budgets for as long as it lives. Not thread-safe.
class Charge {
 public:
  Charge() = default;
  explicit Charge(std::vector<Budget*> budgets) : budgets_(std::move(budgets)) {}
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept;
  ~Charge() { Set(0); }

  uint64_t bytes() const { return bytes_; }

  // How much more every budget has room for.
  uint64_t room() const;

  // ResourceExhausted, and no change, if a budget has no room. Unavailable if that may pass.
  absl::Status Add(uint64_t bytes);
  // Whatever the limits, for bytes that are there already.
  void Set(uint64_t bytes);

 private:
  std::vector<Budget*> budgets_;
  uint64_t bytes_ = 0;
};

// How much the runs under each prefix may store. Thread-safe.
class Quotas {
 public:
  explicit Quotas(const std::map<std::string, uint64_t>& by_prefix);

  // An empty charge against every quota that covers the run.
  Charge For(const std::string& run);
  const std::map<std::string, Budget>& by_prefix() const { return by_prefix_; }

 private:
  std::map<std::string, Budget> by_prefix_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_BUDGET_H_
