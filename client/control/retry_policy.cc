#include "client/control/retry_policy.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr char kFinal[] = "final";
// An operation that brings the server down each time must end too.
constexpr int kMaxSessionsLost = 10;

bool MayPass(const absl::Status& failure) {
  return absl::IsUnavailable(failure) && !IsFinal(failure);
}

}  // namespace

absl::Status Final(absl::Status failure) {
  failure.SetPayload(kFinal, absl::Cord("yes"));
  return failure;
}

bool IsFinal(const absl::Status& failure) { return failure.GetPayload(kFinal).has_value(); }

void RetryPolicy::Progressed() {
  deadline_ = SteadyNow() + timeout_;
  backoff_.Reset();
}

absl::Status RetryPolicy::Check(const CancelCheck& cancel_check) const {
  if (cancel_check) RETURN_IF_ERROR(cancel_check());
  return SteadyNow() < deadline_ ? absl::OkStatus() : last_;
}

absl::Status RetryPolicy::After(const absl::Status& failure, const CancelCheck& cancel_check) {
  if (!MayPass(failure)) return failure;
  if (failure == last_ && SteadyNow() >= deadline_) return failure;  // Check has ended the call.
  last_ = failure;
  if (!failure.GetPayload(kNodeSilence)) {
    last_answer_ = std::string(failure.message());
  } else if (!last_answer_.empty()) {
    last_ = Error(Code::kUnavailable, last_answer_, "; ", failure.message());
  }
  if (note_.empty()) note_ = absl::StrCat("it was tried again after: ", failure.message());
  return backoff_.Pause([&] { return Check(cancel_check); });
}

absl::Status RetryPolicy::After(const absl::Status& failure, Session& session,
                                const CancelCheck& cancel_check) {
  if (!MayPass(failure) || ++sessions_lost_ > kMaxSessionsLost) return failure;
  deadline_ = std::max(deadline_, session.last_alive() + timeout_);
  backoff_.Reset();
  RETURN_IF_ERROR(After(failure, cancel_check));
  if (session.node_silent()) return absl::OkStatus();
  // The call that got no answer may have been about to bring worse news.
  const absl::Status verdict = session.Renew([&] { return Check(cancel_check); });
  return absl::IsUnavailable(verdict) ? absl::OkStatus() : verdict;
}

absl::Status RetryPolicy::Call(ServerList& servers, const google::protobuf::Message& request,
                               google::protobuf::Message& reply, const CancelCheck& cancel_check) {
  while (true) {
    answerer_ = &servers.Pick();
    absl::Status status = answerer_->Call(request, reply, [&] { return Check(cancel_check); });
    if (status.ok()) return status;
    RETURN_IF_ERROR(After(status, cancel_check));
  }
}

}  // namespace ckptd::client
