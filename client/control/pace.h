// What a handle's saves have shown of the store's speed, and of the job's.
#ifndef CKPTD_CLIENT_CONTROL_PACE_H_
#define CKPTD_CLIENT_CONTROL_PACE_H_

#include <atomic>
#include <limits>

namespace ckptd::client {

// Thread-safe.
struct Pace {
  // A second, in the last large save. 0 until there has been one.
  std::atomic<double> bytes_stored = 0;
  std::atomic<double> bytes_on_links = 0;
  std::atomic<double> bytes_on_each_link = 0;
  // From the last save's call until the job first asked whether it was captured.
  std::atomic<double> slack_seconds = std::numeric_limits<double>::infinity();
  std::atomic<bool> copied_to_host = false;  // The last save, because the store was slow.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_PACE_H_
