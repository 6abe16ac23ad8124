#include "common/rpc.h"

#include <grpc/grpc.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <mutex>

#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/locks.h"

namespace ckptd {

using google::protobuf::Message;

struct RpcChannel::Stub {
  explicit Stub(std::shared_ptr<grpc::Channel> channel) : generic(std::move(channel)) {}
  grpc::TemplatedGenericStub<Message, Message> generic;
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

RpcChannel::RpcChannel(std::string what, HostPort server, std::shared_ptr<const Tls> tls)
    : what_(std::move(what)), server_(std::move(server)), tls_(std::move(tls)) {
  // Never undone: gRPC shuts down in the background, which would race with the process's exit.
  static std::once_flag once;
  std::call_once(once, [] {
    StopCheckingLockOrder();
    grpc_init();
  });
}

RpcChannel::~RpcChannel() = default;

std::shared_ptr<RpcChannel::Stub> RpcChannel::Connect() {
  const absl::MutexLock lock(&mutex_);
  if (stub_ == nullptr) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // Data links could not follow it.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    stub_ = std::make_shared<Stub>(
        grpc::CreateCustomChannel("dns:///" + server_.ToString(), ToGrpc(tls_.get()), arguments));
  }
  return stub_;
}

RpcChannel::Answer RpcChannel::Call(const std::string& method, const Headers& headers,
                                    const Message& request, Message& reply, absl::Duration limit,
                                    const Tick& tick) {
  const std::shared_ptr<Stub> stub = Connect();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(After(limit));
  for (const auto& [name, value] : headers) context.AddMetadata(name, value);
  grpc::Status result;
  const auto call = stub->generic.PrepareUnaryCall(&context, method, request, &queue);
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
  if (!interrupted.ok() && !absl::IsUnavailable(interrupted)) return {interrupted, false};
  {
    // A channel that has failed waits ever longer before it connects again.
    const absl::MutexLock lock(&mutex_);
    if (stub_ == stub) stub_.reset();
  }
  if (!interrupted.ok()) return {interrupted, false};
  std::string cause = result.error_code() == grpc::DEADLINE_EXCEEDED
                          ? "no answer for " + absl::FormatDuration(limit)
                          : std::string(CauseIn(result.error_message()));
  if (result.error_code() == grpc::UNIMPLEMENTED) cause = "another kind of server answers there";
  return {
      Error(Code::kUnavailable, "cannot reach ", what_, " at ", server_.ToString(), ": ", cause),
      false};
}

std::string MethodFor(absl::string_view service, const google::protobuf::Descriptor& request) {
  return absl::StrCat("/", service, "/", absl::StripSuffix(request.name(), "Request"));
}

}  // namespace ckptd
