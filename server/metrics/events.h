// What the parts of a server tell whoever keeps count.
#ifndef CKPTD_SERVER_METRICS_EVENTS_H_
#define CKPTD_SERVER_METRICS_EVENTS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace ckptd::server {

// Thread-safe. By itself it ignores everything.
class Events {
 public:
  enum class Operation { kSave, kRestore, kVerify, kProbe, kPeer };
  enum class Stage { kCall, kSlot, kSave, kScrub };

  static Events& None() {
    static Events none;
    return none;
  }

  virtual ~Events() = default;

  // From its request until its reply has been sent.
  virtual void SlotServed(absl::string_view /*transport*/, Operation /*operation*/,
                          uint64_t /*bytes*/, absl::Duration /*taken*/) {}
  virtual void DiskRequests(int64_t /*more*/) {}
  virtual void SaveDurable(absl::Duration /*taken*/) {}
  virtual void Failed(Stage /*stage*/, absl::StatusCode /*cause*/) {}
  virtual void Scrubbed(uint64_t /*bytes*/) {}
  virtual void ScrubRoundEnded() {}
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_METRICS_EVENTS_H_
