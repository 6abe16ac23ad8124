#include "client/core/control.h"

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/limits.h"
#include "common/locks.h"
#include "common/names.h"
#include "common/status.h"
#include "grpc/grpc.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/codegen/proto_utils.h"

namespace ckptd::client {

using google::protobuf::Message;

struct Control::Channel {
  explicit Channel(std::shared_ptr<grpc::Channel> channel) : stub(std::move(channel)) {}
  grpc::TemplatedGenericStub<Message, Message> stub;
};

namespace {

gpr_timespec After(absl::Duration duration) {
  if (duration == absl::InfiniteDuration()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  return gpr_time_from_micros(absl::ToInt64Microseconds(duration), GPR_TIMESPAN);
}

std::shared_ptr<grpc::ChannelCredentials> ToGrpc(const Tls* tls) {
  if (tls == nullptr) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({tls->pem().authority, tls->pem().key, tls->pem().certificate});
}

// gRPC's own account ends with the cause.
absl::string_view CauseIn(absl::string_view message) {
  const size_t last = message.rfind(": ");
  return last == absl::string_view::npos ? message : message.substr(last + 2);
}

}  // namespace

Control::Control(HostPort server, absl::Duration timeout, Credentials credentials)
    : server_(std::move(server)), timeout_(timeout), credentials_(std::move(credentials)) {
  // Never undone: gRPC shuts down in the background, which would race with the process's exit.
  static std::once_flag once;
  std::call_once(once, [] {
    StopCheckingLockOrder();
    grpc_init();
  });
}

Control::~Control() = default;

std::shared_ptr<Control::Channel> Control::Connect() {
  const absl::MutexLock lock(&mutex_);
  if (channel_ == nullptr) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // Data links could not follow it.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    channel_ = std::make_shared<Channel>(
        grpc::CreateCustomChannel("dns:///" + server_.ToString(), ToGrpc(tls().get()), arguments));
  }
  return channel_;
}

absl::Status Control::Call(const Message& request, Message& reply, const Tick& tick) {
  return Try(request, reply, timeout_, tick).status;
}

Control::Answer Control::Try(const Message& request, Message& reply, absl::Duration limit,
                             const Tick& tick) {
  std::string token;
  {
    const absl::MutexLock lock(&mutex_);
    token = token_;
  }
  Answer answer = TryAs(token, request, reply, limit, tick);
  // A job outlives its token, if a new one is put in the file. A denied call has done nothing.
  const std::string newer =
      absl::IsPermissionDenied(answer.status) ? credentials_.RereadToken() : "";
  if (newer.empty() || newer == token) return answer;
  {
    const absl::MutexLock lock(&mutex_);
    token_ = newer;
  }
  return TryAs(newer, request, reply, limit, tick);
}

Control::Answer Control::TryAs(const std::string& token, const Message& request, Message& reply,
                               absl::Duration limit, const Tick& tick) {
  const std::string method = absl::StrCat(
      "/ckptd.v1.Control/", absl::StripSuffix(request.GetDescriptor()->name(), "Request"));
  const std::shared_ptr<Channel> channel = Connect();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(After(limit));
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
  grpc::Status result;
  const auto call = channel->stub.PrepareUnaryCall(&context, method, request, &queue);
  call->StartCall();
  call->Finish(&reply, &result, &result);

  absl::Status interrupted;
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, After(kTickInterval)) == grpc::CompletionQueue::TIMEOUT) {
    if (tick && interrupted.ok()) interrupted = tick();
    if (!interrupted.ok()) context.TryCancel();
  }
  if (result.ok() || result.error_details() == kAnsweredByServer) {
    return {{static_cast<Code>(result.error_code()), result.error_message()}, true};
  }
  if (!interrupted.ok()) return {interrupted, false};
  {
    // A channel that has failed waits ever longer before it connects again.
    const absl::MutexLock lock(&mutex_);
    if (channel_ == channel) channel_.reset();
  }
  const std::string cause = result.error_code() == grpc::DEADLINE_EXCEEDED
                                ? "no answer for " + absl::FormatDuration(limit)
                                : std::string(CauseIn(result.error_message()));
  return {Error(Code::kUnavailable, "cannot reach ckptd at ", server_.ToString(), ": ", cause),
          false};
}

}  // namespace ckptd::client
