// A lock for each run, so that a slow change to one keeps no other waiting.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_RUN_LOCKS_H_
#define CKPTD_SERVER_CATALOG_LOCAL_RUN_LOCKS_H_

#include <memory>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"

namespace ckptd::server {

// It must outlive its locks. Thread-safe.
class RunLocks {
 public:
  using Lock = std::shared_ptr<void>;

  Lock Take(const std::string& key) {
    const auto free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !taken_.contains(key); };
    const absl::MutexLock lock(&mutex_, absl::Condition(&free));
    return Hand(key);
  }
  // Null if it is taken.
  Lock TryTake(const std::string& key) {
    const absl::MutexLock lock(&mutex_);
    return taken_.contains(key) ? nullptr : Hand(key);
  }

 private:
  Lock Hand(const std::string& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    taken_.insert(key);
    return {this, [key](RunLocks* locks) {
              const absl::MutexLock lock(&locks->mutex_);
              locks->taken_.erase(key);
            }};
  }

  absl::Mutex mutex_;
  std::set<std::string> taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_RUN_LOCKS_H_
