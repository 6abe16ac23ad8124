// Where the bytes of a save come from: the caller's memory, or another store.
#ifndef CKPTD_CLIENT_RUN_SAVE_SOURCE_H_
#define CKPTD_CLIENT_RUN_SAVE_SOURCE_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "client/control/session.h"
#include "client/plan/report.h"

namespace ckptd::client {

inline constexpr char kCannotStartOver[] =
    "it cannot start over, since the state was read in place and has been given back";

class SaveSource {
 public:
  virtual ~SaveSource() = default;

  // Before each try. Whether it reads in place may change with it.
  virtual absl::Status MakeDifferences(const CancelCheck& /*cancel_check*/) {
    return absl::OkStatus();
  }
  virtual void Saved() {}
  // Whether some of the bytes have no copy.
  virtual bool reads_in_place() const { return true; }
  // The caller has taken its memory back. Returns whether another try may do without it.
  virtual bool DoWithoutState() { return false; }
  virtual absl::Status AwaitCopies(const CancelCheck& /*cancel_check*/) { return absl::OkStatus(); }
  virtual std::vector<std::shared_ptr<const void>> TakeKeepAlives() { return {}; }
  // Declares the shards, and puts those that the server needs. It may call `captured` once the
  // caller's memory is no longer read. Returns once the server has acknowledged every byte, and
  // nothing is in flight. It may be repeated, with another session.
  virtual absl::Status Send(Session& session, const Progress& progress,
                            const std::function<void()>& captured, Report& report) = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_SAVE_SOURCE_H_
