// Reading everything that is stored, slowly and again and again, so that rot is found while there
// is still time to save again.
#ifndef CKPTD_SERVER_DATA_SCRUBBER_H_
#define CKPTD_SERVER_DATA_SCRUBBER_H_

#include <cstdint>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/limits.h"
#include "common/pages.h"
#include "server/catalog/catalog.h"
#include "server/metrics/events.h"

namespace ckptd::server {

// It reads as a CHECK does, so a pack that fails is marked, and no later save refers to it. It logs
// the tensors, and deletes nothing. Runs until it is destroyed.
class Scrubber {
 public:
  struct Options {
    uint64_t bytes_per_second = 64 * kMiB;      // 0 turns it off.
    absl::Duration interval = absl::Hours(24);  // From the start of one round to that of the next.
  };

  static absl::StatusOr<std::unique_ptr<Scrubber>> Start(Catalog& catalog, const Options& options,
                                                         Events& events);
  Scrubber(const Scrubber&) = delete;
  Scrubber& operator=(const Scrubber&) = delete;
  ~Scrubber() { stop_.Notify(); }

 private:
  class Round;

  Scrubber(Catalog& catalog, const Options& options, Events& events, Pages slot);
  void Run();

  Catalog& catalog_;
  const Options options_;
  Events& events_;
  const Pages slot_;
  absl::Notification stop_;
  std::jthread thread_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_SCRUBBER_H_
