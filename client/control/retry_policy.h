// Deciding whether an operation is to be tried again, so that it rides out a restart of the server.
#ifndef CKPTD_CLIENT_CONTROL_RETRY_POLICY_H_
#define CKPTD_CLIENT_CONTROL_RETRY_POLICY_H_

#include <string>

#include "absl/status/status.h"
#include "client/control/server_list.h"
#include "client/control/server_stub.h"
#include "client/control/session.h"
#include "common/backoff.h"
#include "common/clock.h"

namespace ckptd::client {

// Marks a failure that a new session would not mend.
absl::Status Final(absl::Status failure);
bool IsFinal(const absl::Status& failure);

// For one operation. It is tried again while it is Unavailable, until the timeout has passed since
// the server last had its session. Not thread-safe.
class RetryPolicy {
 public:
  explicit RetryPolicy(absl::Duration timeout) : timeout_(timeout) {}

  // Each returns the failure to give up with, or else OK after a pause.
  absl::Status After(const absl::Status& failure, const CancelCheck& cancel_check);
  absl::Status After(const absl::Status& failure, Session& session,
                     const CancelCheck& cancel_check);
  // The timeout starts anew.
  void Progressed();
  // For a call that may be repeated.
  absl::Status Call(ServerList& servers, const google::protobuf::Message& request,
                    google::protobuf::Message& reply, const CancelCheck& cancel_check);

  // The server that answered it.
  ServerStub& answerer() const { return *answerer_; }
  // Calls `cancel_check`, which may be null. Once the time is up, it returns the last failure.
  absl::Status Check(const CancelCheck& cancel_check) const;
  // For the report. Empty if nothing has failed.
  const std::string& note() const { return note_; }

 private:
  const absl::Duration timeout_;
  absl::Time deadline_ = SteadyNow() + timeout_;
  Backoff backoff_{{absl::Milliseconds(10), absl::Milliseconds(500)}};
  int sessions_lost_ = 0;
  absl::Status last_;
  std::string last_answer_;
  std::string note_;
  ServerStub* answerer_ = nullptr;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_RETRY_POLICY_H_
