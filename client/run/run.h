// One rank's handle on a run.
#ifndef CKPTD_CLIENT_RUN_RUN_H_
#define CKPTD_CLIENT_RUN_RUN_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "client/control/context.h"
#include "client/plan/view.h"
#include "client/run/save.h"

namespace ckptd::client {

// Checks the URL and the options, and that the server answers. The URL need not name a run.
// `staging` overrides the environment's.
absl::StatusOr<std::shared_ptr<Context>> Connect(absl::string_view url, RunOptions options,
                                                 std::optional<Staging> staging = std::nullopt);

// With `under`, also the runs under the context's run, or all if it has none.
absl::Status List(Context& context, bool under,
                  const std::function<void(const v1::Checkpoint&)>& visit);

// Has one save in flight at a time. A normal exit of the process waits for it, and has status 1 if
// it failed and nobody has seen that. Thread-safe.
class Run {
 public:
  static absl::StatusOr<std::unique_ptr<Run>> Open(absl::string_view url, RunOptions options);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  // Waits for the last save.
  ~Run();

  const std::shared_ptr<Context>& context() const { return context_; }

  // Both return the last save's failure, if nobody has seen it.
  absl::StatusOr<std::shared_ptr<Save>> StartSave(const State& state, SaveOptions options);
  absl::Status Wait();
  // Takes the place of a save that this rank cannot start, and fails it on the others.
  void Decline(int64_t step, absl::string_view reason);

  // With no step, all. Returns how many.
  absl::StatusOr<uint64_t> Remove(std::optional<int64_t> step);
  // Removes the steps above this one, all or none, once the last save has ended. Returns how many.
  absl::StatusOr<uint64_t> Rewind(int64_t step);
  absl::Status Pin(int64_t step, bool pinned);

 private:
  explicit Run(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  absl::StatusOr<uint64_t> SendRemoval(v1::RemoveRequest request);
  absl::Status WaitLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ranks are paired by the step and this, so one that misses a save is back in step at the next.
  uint64_t CountTry(std::optional<int64_t> step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<References> references_ =
      context_->options.deltas ? std::make_shared<References>(context_) : nullptr;
  absl::Mutex mutex_;
  std::optional<int64_t> step_ ABSL_GUARDED_BY(mutex_);
  uint64_t tries_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<Save> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_RUN_H_
