#include "client/control/session.h"

#include <algorithm>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {

Session::Session(ServerStub& stub, v1::Lease lease) : stub_(stub), lease_(std::move(lease)) {
  // Renewals also bring the news that another rank has failed, so they are never rare.
  const absl::Duration interval = std::min(
      {absl::Seconds(1), absl::Milliseconds(lease_.milliseconds()) / 4, stub_.silence_limit() / 4});
  heartbeat_ = std::thread([this, interval] {
    while (!closing_.WaitForNotificationWithTimeout(interval)) Renew().IgnoreError();
  });
}

Session::~Session() {
  closing_.Notify();
  heartbeat_.join();
  End(absl::CancelledError("its handle was closed"));
}

std::vector<v1::Endpoint> Session::endpoints() const {
  std::vector<v1::Endpoint> endpoints(lease_.endpoints().begin(), lease_.endpoints().end());
  for (v1::Endpoint& endpoint : endpoints) {
    if (endpoint.host().empty()) endpoint.set_host(stub_.server().host);
  }
  return endpoints;
}

absl::Status Session::Call(const google::protobuf::Message& request,
                           google::protobuf::Message& reply, const CancelCheck& cancel_check) {
  const CancelCheck watched = [&] {
    if (cancel_check) RETURN_IF_ERROR(cancel_check());
    return clustered() ? contact() : absl::OkStatus();
  };
  return stub_.Try(request, reply, stub_.timeout(), watched).status;
}

absl::Status Session::Renew(const CancelCheck& cancel_check) {
  v1::RenewRequest request;
  request.set_session(id());
  if (waiting_) Progressed();
  request.set_progress(progress_ + queue_moves_);
  v1::RenewReply reply;
  const ServerStub::Answer answer = stub_.Try(request, reply, stub_.silence_limit(), [&] {
    if (closing_.HasBeenNotified()) return absl::CancelledError("closing");
    return cancel_check ? cancel_check() : absl::OkStatus();
  });
  if (reply.has_lane_turns() && lane_turns_.exchange(reply.lane_turns()) != reply.lane_turns()) {
    ++queue_moves_;
  }
  const absl::MutexLock lock(&mutex_);
  silence_ = answer.from_server ? absl::OkStatus() : answer.status;
  if (answer.from_server) {
    verdict_.Update(answer.status);
    last_heard_ = SteadyNow();
  }
  if (answer.status.ok()) last_alive_ = last_heard_;
  return verdict_;
}

absl::Status Session::verdict() const {
  const absl::MutexLock lock(&mutex_);
  return verdict_;
}

absl::Status Session::contact() const {
  const absl::MutexLock lock(&mutex_);
  return SteadyNow() - last_heard_ > stub_.silence_limit() ? silence_ : absl::OkStatus();
}

absl::Status Session::Check() const {
  RETURN_IF_ERROR(verdict());
  return contact();
}

bool Session::answering() const {
  const absl::MutexLock lock(&mutex_);
  return silence_.ok();
}

absl::Time Session::last_alive() const {
  const absl::MutexLock lock(&mutex_);
  return last_alive_;
}

void Session::End(const absl::Status& why, bool again) {
  if (ended_.exchange(true) || node_silent()) return;
  v1::EndRequest request;
  request.set_session(id());
  request.set_reason(std::string(why.message().substr(0, kKiB)));
  request.set_cause(why.raw_code());
  request.set_again(again);
  v1::Empty reply;
  stub_.Try(request, reply, std::min(kBriefCallLimit, stub_.timeout()), {});
}

}  // namespace ckptd::client
