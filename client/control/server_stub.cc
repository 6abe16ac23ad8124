#include "client/control/server_stub.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::client {

using google::protobuf::Message;

ServerStub::ServerStub(HostPort server, absl::Duration timeout, Credentials credentials)
    : timeout_(timeout),
      credentials_(std::move(credentials)),
      channel_("ckptd", std::move(server), credentials_.tls) {}

absl::Duration ServerStub::silence_limit() const {
  const absl::MutexLock lock(&mutex_);
  return cluster_.empty() ? timeout_ : std::max(timeout_ / 4, std::min(timeout_, absl::Seconds(2)));
}

absl::Time ServerStub::last_failed() const {
  const absl::MutexLock lock(&mutex_);
  return last_failed_;
}

void ServerStub::ExpectCluster(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  cluster_ = id;
}

absl::Status ServerStub::Call(const Message& request, Message& reply,
                              const CancelCheck& cancel_check) {
  return Try(request, reply, silence_limit(), cancel_check).status;
}

ServerStub::Answer ServerStub::Try(const Message& request, Message& reply, absl::Duration limit,
                                   const CancelCheck& cancel_check) {
  std::string token;
  Answer answer = TryOnce(request, reply, limit, cancel_check, token);
  // A job outlives its token, if a new one is put in the file. A denied call has done nothing.
  const std::string newer =
      absl::IsPermissionDenied(answer.status) ? credentials_.RereadToken() : "";
  if (newer.empty() || newer == token) return answer;
  {
    const absl::MutexLock lock(&mutex_);
    token_ = newer;
  }
  return TryOnce(request, reply, limit, cancel_check, token);
}

ServerStub::Answer ServerStub::TryOnce(const Message& request, Message& reply, absl::Duration limit,
                                       const CancelCheck& cancel_check, std::string& token) {
  RpcChannel::Headers headers;
  {
    const absl::MutexLock lock(&mutex_);
    token = token_;
    if (!token.empty()) headers.emplace_back("authorization", "Bearer " + token);
    if (!cluster_.empty()) headers.emplace_back(kClusterHeader, cluster_);
  }
  // At each call, since gRPC connects again by itself.
  Answer answer{tls() == nullptr ? local_server_.Check(limit) : absl::OkStatus(), false};
  if (absl::IsPermissionDenied(answer.status)) return {answer.status, true};
  if (answer.status.ok()) {
    answer = channel_.Call(MethodFor(kControlService, *request.GetDescriptor()), headers, request,
                           reply, limit, cancel_check);
  }
  if (!answer.from_server || absl::IsUnavailable(answer.status) || absl::IsUnknown(answer.status)) {
    const absl::MutexLock lock(&mutex_);
    last_failed_ = SteadyNow();
    if (!answer.from_server && !cluster_.empty())
      answer.status.SetPayload(kNodeSilence, absl::Cord("yes"));
  }
  return answer;
}

}  // namespace ckptd::client
