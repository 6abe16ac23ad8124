#include "common/net/rpc.h"

#include <grpc/grpc.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <mutex>

#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/locks.h"
#include "common/net/server_key.h"

namespace ckptd {

using google::protobuf::Message;

struct RpcChannel::Stub {
  explicit Stub(std::shared_ptr<grpc::Channel> channel) : generic(std::move(channel)) {}
  grpc::GenericStub generic;
};

namespace {

gpr_timespec After(absl::Duration duration) {
  if (duration == absl::InfiniteDuration()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  return gpr_time_from_micros(absl::ToInt64Microseconds(duration), GPR_TIMESPAN);
}

class FingerprintVerifier final : public grpc::experimental::ExternalCertificateVerifier {
 public:
  using Request = grpc::experimental::TlsCustomVerificationCheckRequest;

  explicit FingerprintVerifier(std::string wanted) : wanted_(std::move(wanted)) {}

  bool Verify(Request* request, std::function<void(grpc::Status)> /*later*/,
              grpc::Status* verdict) override {
    const grpc::string_ref shown = request->peer_cert();
    *verdict = FingerprintOfPem({shown.data(), shown.size()}) == wanted_
                   ? grpc::Status::OK
                   : grpc::Status(grpc::UNAUTHENTICATED,
                                  "its key is not the one that the tokens were made for");
    return true;
  }
  void Cancel(Request* /*request*/) override {}

 private:
  const std::string wanted_;
};

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ByFingerprint(const TlsState& tls) {
  // gRPC wants an authority even if it asks none, and the host may have no bundle of them.
  ASSIGN_OR_RETURN(const std::string unused_key, NewServerKey());
  ASSIGN_OR_RETURN(const SelfSigned unused, SelfSign(unused_key));
  std::vector<grpc::experimental::IdentityKeyCertPair> own;
  if (!tls.pem.key.empty()) own.push_back({tls.pem.key, tls.pem.certificate});
  grpc::experimental::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(
      std::make_shared<grpc::experimental::StaticDataCertificateProvider>(unused.certificate, own));
  options.watch_root_certs();
  if (!own.empty()) options.watch_identity_key_cert_pairs();
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(
      FingerprintVerifier::Create<FingerprintVerifier>(tls.fingerprint));
  return grpc::experimental::TlsCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ToGrpc(const Tls* tls) {
  if (tls == nullptr) return grpc::InsecureChannelCredentials();
  const std::shared_ptr<const TlsState> now = tls->Current();
  if (!now->fingerprint.empty()) return ByFingerprint(*now);
  return grpc::SslCredentials({now->pem.authority, now->pem.key, now->pem.certificate});
}

bool Parse(grpc::ByteBuffer& bytes, Message& message) {
  grpc::ProtoBufferReader reader(&bytes);
  return reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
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

absl::StatusOr<std::shared_ptr<RpcChannel::Stub>> RpcChannel::Connect() {
  const absl::MutexLock lock(&mutex_);
  if (stub_ == nullptr) {
    ASSIGN_OR_RETURN(const auto credentials, ToGrpc(tls_.get()));
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // Data links could not follow it.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    stub_ = std::make_shared<Stub>(
        grpc::CreateCustomChannel("dns:///" + server_.ToString(), credentials, arguments));
  }
  return stub_;
}

RpcChannel::Answer RpcChannel::Call(const std::string& method, const Headers& headers,
                                    const Message& request, Message& reply, absl::Duration limit,
                                    const CancelCheck& cancel_check) {
  for (const auto& [name, value] : headers) {
    if (name == "authorization" && tls_ == nullptr)
      return {absl::PermissionDeniedError("a token is never sent without TLS"), false};
  }
  const absl::StatusOr<std::shared_ptr<Stub>> connected = Connect();
  if (!connected.ok()) return {absl::UnavailableError(connected.status().message()), false};
  const std::shared_ptr<Stub>& stub = *connected;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(After(limit));
  for (const auto& [name, value] : headers) context.AddMetadata(name, value);
  grpc::Status result;
  const grpc::Slice encoded(request.SerializeAsString());
  grpc::ByteBuffer received;
  const auto call =
      stub->generic.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&encoded, 1), &queue);
  call->StartCall();
  call->Finish(&received, &result, &result);

  absl::Status interrupted;
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, After(kCheckInterval)) == grpc::CompletionQueue::TIMEOUT) {
    if (cancel_check && interrupted.ok()) interrupted = cancel_check();
    if (!interrupted.ok()) context.TryCancel();
  }
  if (result.ok() && !Parse(received, reply)) result = {grpc::INTERNAL, "a malformed reply"};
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
