// What the job has asked of a save so far.
#ifndef CKPTD_CLIENT_RUN_DEMAND_H_
#define CKPTD_CLIENT_RUN_DEMAND_H_

#include <algorithm>
#include <atomic>

#include "absl/time/time.h"
#include "client/control/pace.h"
#include "common/clock.h"

namespace ckptd::client {

// Only the first question counts. Thread-safe.
class Demand {
 public:
  explicit Demand(Pace& pace) : pace_(pace) {}

  void AskedForCapture() {
    if (First(Question::kCapture))
      pace_.slack_seconds = absl::ToDoubleSeconds(SteadyNow() - start_);
  }
  void WaitsForTheEnd() { First(Question::kEnd); }

  // An earlier capture would gain such a job nothing.
  bool waits_for_the_end() const { return question_ == Question::kEnd; }
  // Until the job will want its state back, judging by its last save. It may be infinite.
  absl::Duration time_left() const {
    if (waits_for_the_end()) return absl::InfiniteDuration();
    return std::max(absl::ZeroDuration(),
                    start_ + absl::Seconds(pace_.slack_seconds.load()) - SteadyNow());
  }

 private:
  enum class Question { kNone, kCapture, kEnd };

  bool First(Question question) {
    Question none = Question::kNone;
    return question_.compare_exchange_strong(none, question);
  }

  Pace& pace_;
  const absl::Time start_ = SteadyNow();
  std::atomic<Question> question_ = Question::kNone;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_DEMAND_H_
