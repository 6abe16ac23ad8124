#include "client/control/server_stub.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::client {

using google::protobuf::Message;

ServerStub::ServerStub(HostPort server, absl::Duration timeout, Credentials credentials,
                       Folder* folder)
    : timeout_(timeout),
      credentials_(std::move(credentials)),
      server_(std::move(server)),
      folder_(folder) {}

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

absl::StatusOr<std::shared_ptr<ServerStub::Channel>> ServerStub::ChannelFor(
    const Message& request, absl::Duration limit, const CancelCheck& cancel_check) {
  HostPort address = server_;
  if (folder_ != nullptr) {
    const bool saves = request.GetDescriptor() == v1::BeginSaveRequest::descriptor();
    ASSIGN_OR_RETURN(address, folder_->Reach(saves, limit, cancel_check));
  }
  const absl::MutexLock lock(&mutex_);
  if (channel_ == nullptr || channel_->rpc.server() != address)
    channel_ = std::shared_ptr<Channel>(new Channel{{"ckptd", address, credentials_.tls}});
  return channel_;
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
  const absl::StatusOr<std::shared_ptr<Channel>> channel = ChannelFor(request, limit, cancel_check);
  Answer answer{channel.status(), false};
  // At each call, since gRPC connects again by itself.
  if (channel.ok() && tls() == nullptr) answer.status = (*channel)->local_server.Check(limit);
  if (absl::IsPermissionDenied(answer.status)) return {answer.status, true};
  if (answer.status.ok()) {
    answer = (*channel)->rpc.Call(MethodFor(kControlService, *request.GetDescriptor()), headers,
                                  request, reply, limit, cancel_check);
  }
  if (folder_ != nullptr && absl::StrContains(answer.status.message(), "did not join the save")) {
    answer.status =
        Error(answer.status.code(), answer.status.message(),
              "; every rank must save the same steps, and with a folder all must be on one host");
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
