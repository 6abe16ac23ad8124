// Which checkpoints a job's state comes from, so that it never adds to a run that another job has
// written to meanwhile.
#ifndef CKPTD_CLIENT_CONTROL_LINEAGE_H_
#define CKPTD_CLIENT_CONTROL_LINEAGE_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"

namespace ckptd::client {

// Of one run's handle. Until that has restored or saved, or found the run empty, it has none, and
// its save may follow any checkpoint. Thread-safe.
class Lineage {
 public:
  static constexpr size_t kMostRemembered = 64;

  // With `must_resume`, it starts as if the run had been found empty, and each restore is a resume.
  explicit Lineage(bool must_resume) : must_resume_(must_resume), known_(must_resume) {}

  void FoundEmpty();
  // Otherwise it may be to evaluate an older checkpoint, which does not lose the latest.
  void Restored(int64_t step, const std::string& id);
  void Saved(int64_t step, const std::string& id);
  void MayHaveSaved(int64_t step, const std::string& id);
  // With no step, all.
  void Removed(std::optional<int64_t> step);
  void Rewound(int64_t step);

  std::optional<v1::Parents> parents() const;

 private:
  const bool must_resume_;
  mutable absl::Mutex mutex_;
  bool known_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<int64_t, std::string>> own_ ABSL_GUARDED_BY(mutex_);  // Steps and ids.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_LINEAGE_H_
