#include "server/rpc/call_server.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "ckptd/control.grpc.pb.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/net/address.h"
#include "common/net/socket_owner.h"
#include "common/status.h"
#include "google/protobuf/empty.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "server/rpc/peer_labels.h"
#include "server/rpc/server_credentials.h"

namespace ckptd::server {
namespace {

using google::protobuf::Message;

constexpr int kThreadsPerPool = 8;
// The reflection service is synchronous, and needs no token.
constexpr int kReflectionThreads = 4;
// A client has a renewal going for each of its sessions, and a call for each of its threads.
constexpr int kCallsPerConnection = 1024;
// For a handshake, and for an acknowledgement of what was sent.
constexpr int kPeerSilenceMs = 20'000;

// Unknown and Unavailable are also what gRPC makes of its own troubles; the client tells the
// server's answers apart by the details.
grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, which has a size limit and spends 3 bytes on some characters.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, 2 * kKiB)), kAnsweredByServer};
}

// The destructor finishes the work that it has.
class ThreadPool {
 public:
  ThreadPool() {
    for (std::jthread& thread : threads_) thread = std::jthread([this] { Work(); });
  }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() {
    for (int stopped = 0; stopped < kThreadsPerPool; ++stopped) Add(nullptr);
  }

  void Add(std::function<void()> work) {
    const absl::MutexLock lock(&mutex_);
    waiting_.push_back(std::move(work));
    added_.Signal();
  }

 private:
  std::function<void()> Next() {
    const absl::MutexLock lock(&mutex_);
    while (waiting_.empty()) added_.Wait(&mutex_);
    std::function<void()> work = std::move(waiting_.front());
    waiting_.pop_front();
    return work;
  }

  void Work() {
    while (const std::function<void()> work = Next()) work();
  }

  absl::Mutex mutex_;
  absl::CondVar added_;
  std::deque<std::function<void()>> waiting_ ABSL_GUARDED_BY(mutex_);
  std::array<std::jthread, kThreadsPerPool> threads_;
};

struct GrpcCall final : Call {
  // What the completion queue hands back.
  struct Event {
    GrpcCall* call;
  };

  explicit GrpcCall(Events& told) : events(told) { context.AsyncNotifyWhenDone(&over); }
  // The answer may have gone out before its thread is back from sending it.
  ~GrpcCall() override { const absl::MutexLock lock(&answering); }

  absl::string_view header(const char* name) const override {
    const auto found = context.client_metadata().find(name);
    if (found == context.client_metadata().end()) return "";
    return {found->second.data(), found->second.size()};
  }

  absl::string_view request() override {
    if (!bytes.TrySingleSlice(&joined).ok()) std::ignore = bytes.DumpToSingleSlice(&joined);
    bytes.Clear();
    return {reinterpret_cast<const char*>(joined.begin()), joined.size()};
  }

  const std::string& peer() const override { return label; }
  bool cancelled() const override { return is_over; }

  void Answer(const absl::Status& status, const Message& reply) override {
    const absl::MutexLock lock(&answering);
    events.Failed(Events::Stage::kCall, status.code());
    if (!status.ok()) return stream.Finish(ToGrpc(status), &answered);
    const grpc::Slice encoded(reply.SerializeAsString());
    stream.WriteAndFinish(grpc::ByteBuffer(&encoded, 1), {}, grpc::Status::OK, &answered);
  }

  // For a call that reaches no method.
  void Reject(grpc::StatusCode code) { stream.Finish({code, ""}, &answered); }

  const Method* method = nullptr;
  Events& events;
  std::string label;
  absl::Mutex answering;
  grpc::GenericServerContext context;
  grpc::ByteBuffer bytes;
  grpc::Slice joined;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  Event arrived{this};
  Event read{this};
  Event answered{this};
  Event over{this};
  int events_left = 2;  // The last two, once it has arrived.
  std::atomic<bool> is_over = false;
};

class GrpcServer final : public CallServer {
 public:
  GrpcServer(std::vector<Method> methods, Events& events) : events_(events) {
    for (Method& method : methods) {
      if (method.pool != Method::Pool::kNone) pools_.try_emplace(method.pool);
      const std::string path = method.path;
      methods_.emplace(path, std::move(method));
    }
  }

  ~GrpcServer() override {
    if (server_ != nullptr)
      server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Milliseconds(200)));
    {
      // Each call needs the queue to end. The one that is expected fails at the shutdown.
      const auto none = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return calls_alive_ == 0; };
      const absl::MutexLock lock(&mutex_, absl::Condition(&none));
    }
    queue_->Shutdown();
    if (thread_.joinable()) {
      thread_.join();
    } else {
      Poll();
    }
  }

  absl::Status Serve(const std::shared_ptr<const Tls>& tls, const Limits& limits) {
    static std::once_flag once;
    std::call_once(once, [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        CredentialsFor(tls));
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kPeerSilenceMs);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kCallsPerConnection);
    if (limits.connection_age) {
      const auto age = static_cast<int>(absl::ToInt64Milliseconds(*limits.connection_age));
      builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, age);
      builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, age);
    }
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(limits.buffer_bytes).SetMaxThreads(kReflectionThreads));
    builder.SetMaxReceiveMessageSize(static_cast<int>(limits.request_bytes));
    // A small message must not unpack into a large one.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.RegisterAsyncGenericService(&calls_);
    // Reflection lists only generated services. Under a host that nobody knows, this one gets no
    // call.
    builder.RegisterService(Id::Random().Hex(), &listed_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("cannot start gRPC");
    SetServing(false);
    Expect();
    thread_ = std::thread([this] { Poll(); });
    return absl::OkStatus();
  }

  void Take(const Fd& connection, std::string label) override {
    const int on = 1;
    setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    setsockopt(connection.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &kPeerSilenceMs,
               sizeof(kPeerSilenceMs));
    const absl::StatusOr<Ends> ends = EndsOf(connection.get());
    if (!ends.ok()) return;
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters given;
    given.fd = fcntl(connection.get(), F_DUPFD_CLOEXEC, 0);  // gRPC closes it.
    if (given.fd < 0) return;
    labels_.Add(given.fd, ends->remote.Numeric(), std::move(label));
    acceptor_->HandleNewConnection(&given);
  }

  void SetServing(bool serving) override {
    for (const char* service : {"", kControlService})
      server_->GetHealthCheckService()->SetServingStatus(service, serving);
  }

 private:
  void CountCalls(int change) {
    const absl::MutexLock lock(&mutex_);
    calls_alive_ += change;
  }

  void Expect() {
    auto* call = new GrpcCall(events_);
    CountCalls(1);
    calls_.RequestCall(&call->context, &call->stream, queue_.get(), queue_.get(), &call->arrived);
  }

  void Poll() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      GrpcCall* call = static_cast<GrpcCall::Event*>(tag)->call;
      if (tag == &call->over) call->is_over = true;
      if (tag == &call->arrived && ok) {
        Expect();
        ReadRequest(*call);
      } else if (tag == &call->read) {
        ok ? Dispatch(*call) : call->Reject(grpc::INTERNAL);
      } else if (tag == &call->arrived || --call->events_left == 0) {
        delete call;
        CountCalls(-1);
      }
    }
  }

  void ReadRequest(GrpcCall& call) {
    const auto found = methods_.find(call.context.method());
    if (found == methods_.end()) return call.Reject(grpc::UNIMPLEMENTED);
    call.method = &found->second;
    call.stream.Read(&call.bytes, &call.read);
  }

  void Dispatch(GrpcCall& call) {
    const Method& method = *call.method;
    call.label = labels_.Find(call.context.peer());
    if (method.pool == Method::Pool::kNone) return method.handle(call);
    pools_[method.pool].Add([&] {
      // Its client has gone on, and a late effect could undo what it has done since.
      if (call.cancelled()) return call.Answer(absl::CancelledError(), google::protobuf::Empty());
      method.handle(call);
    });
  }

  std::map<std::string, Method> methods_;  // By path.
  Events& events_;
  PeerLabels labels_;
  grpc::AsyncGenericService calls_;
  v1::Control::AsyncService listed_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::map<Method::Pool, ThreadPool> pools_;
  absl::Mutex mutex_;
  int calls_alive_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CallServer>> CallServer::Start(std::vector<Method> methods,
                                                              const std::shared_ptr<const Tls>& tls,
                                                              const Limits& limits,
                                                              Events& events) {
  auto server = std::make_unique<GrpcServer>(std::move(methods), events);
  RETURN_IF_ERROR(server->Serve(tls, limits));
  return server;
}

}  // namespace ckptd::server
