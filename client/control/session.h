// The client's side of a lease: kept alive from a thread, and given back at the end.
#ifndef CKPTD_CLIENT_CONTROL_SESSION_H_
#define CKPTD_CLIENT_CONTROL_SESSION_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "ckptd/control.pb.h"
#include "client/control/server_stub.h"
#include "common/clock.h"

namespace ckptd::client {

// Thread-safe.
class Session {
 public:
  // For calls whose answer is not needed: a lease lapses by itself.
  static constexpr absl::Duration kBriefCallLimit = absl::Seconds(2);

  // `stub` must outlive the session.
  Session(ServerStub& stub, v1::Lease lease);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const std::string& id() const { return lease_.session(); }
  ServerStub& stub() const { return stub_; }
  bool clustered() const { return lease_.clustered(); }
  bool only_archived() const { return lease_.only_archived(); }
  // Each has its host.
  std::vector<v1::Endpoint> endpoints() const;

  // Fails once the server has said that the session, or its save, is over.
  absl::Status verdict() const;
  // Fails while the server has not been heard from for the stub's silence limit.
  absl::Status contact() const;
  absl::Status Check() const;
  // Whether the last renewal was answered.
  bool answering() const;
  // It was not, and the server is a node of a cluster, so that others are worth more than a wait.
  bool node_silent() const { return clustered() && !answering(); }
  // When the server was last known to have it.
  absl::Time last_alive() const;
  // The call may take the whole timeout, for as long as the server answers renewals.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& reply,
                    const CancelCheck& cancel_check);
  // Asks the server now, and returns the verdict.
  absl::Status Renew(const CancelCheck& cancel_check = {});

  // Counts towards a save's deadline for progress.
  void Progressed() { ++progress_; }
  // While it is set, each renewal does, for a wait that has a deadline of its own.
  void SetWaiting(bool waiting) { waiting_ = waiting; }
  // Counts the times that the server's queue for lanes was seen to move, with a link of ours in it.
  const std::atomic<uint64_t>& queue_moves() const { return queue_moves_; }
  // Fails an open save on every rank, or with `again` has them start it over. The destructor ends
  // it too.
  void End(const absl::Status& why, bool again = false);

 private:
  ServerStub& stub_;
  const v1::Lease lease_;
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<uint64_t> lane_turns_ = 0;
  std::atomic<uint64_t> queue_moves_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<bool> ended_ = false;
  absl::Notification closing_;
  mutable absl::Mutex mutex_;
  absl::Status verdict_ ABSL_GUARDED_BY(mutex_);
  absl::Status silence_ ABSL_GUARDED_BY(mutex_);  // Why the last renewal got no answer.
  absl::Time last_heard_ ABSL_GUARDED_BY(mutex_) = SteadyNow();
  absl::Time last_alive_ ABSL_GUARDED_BY(mutex_) = SteadyNow();
  std::thread heartbeat_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_SESSION_H_
