#include "common/backoff.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/id.h"

namespace ckptd {

absl::Duration Backoff::Next() {
  const absl::Duration pause =
      std::exchange(next_, std::min(std::max(2 * next_, options_.first), options_.longest));
  return options_.jitter ? pause * Id::Random().bytes[0] / 256 : pause;
}

absl::Status Backoff::Pause(const CancelCheck& cancel_check) {
  const absl::Time until = SteadyNow() + Next();
  do {
    absl::SleepFor(std::min(until - SteadyNow(), kCheckInterval));
    if (cancel_check) RETURN_IF_ERROR(cancel_check());
  } while (SteadyNow() < until);
  return absl::OkStatus();
}

absl::Status Retry(Backoff::Options pauses, const std::function<absl::Status()>& attempt,
                   const std::function<bool(const absl::Status& failure)>& again) {
  Backoff backoff(pauses);
  while (true) {
    absl::Status status = attempt();
    if (status.ok() || !again(status)) return status;
    absl::SleepFor(backoff.Next());
  }
}

}  // namespace ckptd
