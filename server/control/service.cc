#include "server/control/service.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "ckptd/control.grpc.pb.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/store/disk_probe.h"

namespace ckptd::server {
namespace {

using Context = grpc::ServerContext;

// Unknown and Unavailable are also what gRPC makes of its own troubles; the client tells the
// server's answers apart by the details.
grpc::Status Answer(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  // The message travels in a header, which has a size limit and spends 3 bytes on some characters.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, 2 * kKiB)), kAnsweredByServer};
}

class Service final : public v1::Control::WithCallbackMethod_Seal<v1::Control::Service>,
                      public ControlServer {
 public:
  Service(Sessions& sessions, Catalog& catalog, Packs& packs)
      : sessions_(sessions), catalog_(catalog), packs_(packs) {}
  ~Service() override {
    if (server_ != nullptr)
      server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Milliseconds(200)));
  }

  absl::Status Start(const HostPort& where) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(where.ToString(), grpc::InsecureServerCredentials(), &port_);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (server_ != nullptr) return absl::OkStatus();
    return Error(Code::kInternal, "cannot listen on ", where.ToString(), "; is the port in use?");
  }

  uint16_t port() const override { return port_; }

 private:
  grpc::Status Ping(Context* /*context*/, const v1::PingRequest* request,
                    v1::PingReply* reply) override {
    reply->set_version(kVersion);
    if (request->protocol_version() == kProtocolVersion) return grpc::Status::OK;
    return Answer(Error(Code::kUnimplemented, "ckptd ", kVersion, " speaks protocol ",
                        kProtocolVersion, " and the client ", request->protocol_version()));
  }

  grpc::Status BeginSave(Context* /*context*/, const v1::BeginSaveRequest* request,
                         v1::BeginSaveReply* reply) override {
    return Answer(sessions_.BeginSave(*request, *reply));
  }

  grpc::Status Declare(Context* /*context*/, const v1::DeclareRequest* request,
                       v1::DeclareReply* reply) override {
    return Answer(sessions_.Declare(*request, *reply));
  }

  // A callback method, so that a rank that waits for the others holds no thread.
  grpc::ServerUnaryReactor* Seal(grpc::CallbackServerContext* context,
                                 const v1::SealRequest* request, v1::Empty* /*reply*/) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    sessions_.Seal(*request,
                   [reactor](const absl::Status& outcome) { reactor->Finish(Answer(outcome)); });
    return reactor;
  }

  grpc::Status Find(Context* /*context*/, const v1::FindRequest* request,
                    v1::FindReply* reply) override {
    return Answer(sessions_.Find(*request, *reply));
  }

  grpc::Status ReadManifest(Context* /*context*/, const v1::ReadManifestRequest* request,
                            v1::ReadManifestReply* reply) override {
    return Answer(sessions_.ReadManifest(*request, *reply));
  }

  grpc::Status Renew(Context* /*context*/, const v1::RenewRequest* request,
                     v1::RenewReply* reply) override {
    return Answer(sessions_.Renew(*request, *reply));
  }

  grpc::Status End(Context* /*context*/, const v1::EndRequest* request,
                   v1::Empty* /*reply*/) override {
    sessions_.End(*request);
    return grpc::Status::OK;
  }

  grpc::Status List(Context* /*context*/, const v1::ListRequest* request,
                    v1::ListReply* reply) override {
    return Answer(sessions_.List(*request, *reply));
  }

  grpc::Status Remove(Context* /*context*/, const v1::RemoveRequest* request,
                      v1::RemoveReply* reply) override {
    if (!request->has_step() && !request->all()) {
      return Answer(absl::InvalidArgumentError("a removal needs a step, or all"));
    }
    const absl::StatusOr<uint64_t> removed = catalog_.Remove(
        request->run(), request->has_step() ? std::optional(request->step()) : std::nullopt);
    reply->set_removed(removed.value_or(0));
    return Answer(removed.status());
  }

  grpc::Status Pin(Context* /*context*/, const v1::PinRequest* request,
                   v1::Empty* /*reply*/) override {
    return Answer(catalog_.Pin(request->run(), request->step(), request->pinned()));
  }

  grpc::Status BeginProbe(Context* /*context*/, const v1::BeginProbeRequest* /*request*/,
                          v1::Lease* reply) override {
    sessions_.BeginProbe(*reply);
    return grpc::Status::OK;
  }

  grpc::Status MeasureDisks(Context* context, const v1::MeasureDisksRequest* request,
                            v1::MeasureDisksReply* reply) override {
    if (measuring_.test_and_set()) {
      return Answer(absl::UnavailableError("the server's disks are being measured already"));
    }
    const absl::StatusOr<DiskRates> rates =
        server::MeasureDisks(packs_, std::min(request->bytes(), kMaxTensorBytes),
                             std::min(absl::Milliseconds(request->limit_ms()), absl::Seconds(15)),
                             [context] { return !context->IsCancelled(); });
    measuring_.clear();
    if (!rates.ok()) return Answer(rates.status());
    reply->set_write_bytes_per_second(rates->write);
    reply->set_read_bytes_per_second(rates->read);
    return grpc::Status::OK;
  }

  Sessions& sessions_;
  Catalog& catalog_;
  Packs& packs_;
  std::atomic_flag measuring_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ControlServer>> ServeControl(const HostPort& where,
                                                            Sessions& sessions, Catalog& catalog,
                                                            Packs& packs) {
  auto service = std::make_unique<Service>(sessions, catalog, packs);
  RETURN_IF_ERROR(service->Start(where));
  return service;
}

}  // namespace ckptd::server
