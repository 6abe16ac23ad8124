#include "server/control/service.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/names.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "server/catalog/audit_log.h"
#include "server/control/parsed_size.h"
#include "server/store/packs/disk_probe.h"

namespace ckptd::server {
namespace {

using Pool = Method::Pool;

// Smaller requests are not counted, so that a session can be renewed and ended with no memory left.
constexpr uint64_t kFreeRequestBytes = 64 * kKiB;

absl::Status Parse(absl::string_view bytes, Charge& memory, google::protobuf::Message& request) {
  const std::optional<uint64_t> weight = EstimateParsedBytes(bytes, *request.GetDescriptor());
  if (weight > kFreeRequestBytes) RETURN_IF_ERROR(memory.Add(*weight));
  if (weight && request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return absl::OkStatus();
  return absl::InvalidArgumentError("a malformed request");
}

// Whoever has taken over a node's address must not tell its clients that nothing is found.
absl::Status CheckCluster(Catalog& catalog, absl::string_view wanted) {
  if (wanted.empty() || wanted == ClusterOf(catalog.cluster_node())) return absl::OkStatus();
  return Error(Code::kUnavailable, "the server is not a node of the cluster ", Quote(wanted));
}

class Table {
 public:
  Table(Tokens& tokens, Catalog& catalog, Budget& memory)
      : tokens_(tokens), catalog_(catalog), memory_(memory) {}

  // `handle` gets the caller, the request and the call, which it must answer.
  template <typename Request, typename Handle>
  void AddCall(Pool pool, Handle handle) {
    const auto checked = [&tokens = tokens_, &catalog = catalog_, &memory = memory_,
                          handle](Call& call) {
      const absl::StatusOr<std::shared_ptr<const Caller>> caller =
          tokens.Identify(call.header("authorization"), call.peer());
      Charge charge({&memory});
      google::protobuf::Arena arena;
      Request& request = *google::protobuf::Arena::CreateMessage<Request>(&arena);
      absl::Status read = CheckCluster(catalog, call.header(kClusterHeader));
      if (read.ok()) read = caller.ok() ? Parse(call.request(), charge, request) : caller.status();
      if (!read.ok()) return call.Answer(read, v1::Empty());
      handle(**caller, request, call);
    };
    methods_.push_back({MethodFor(kControlService, *Request::descriptor()), pool, checked});
  }

  // `handle` gets the caller, the request and the reply, and returns the status.
  template <typename Request, typename Reply, typename Handle>
  void Add(Pool pool, Handle handle) {
    AddCall<Request>(pool, [handle](const Caller& caller, const Request& request, Call& call) {
      Reply reply;
      call.Answer(handle(caller, request, reply), reply);
    });
  }

  template <typename Request, typename Reply>
  void Add(Pool pool, Sessions& sessions,
           absl::Status (Sessions::*method)(const Caller&, const Request&, Reply&)) {
    Add<Request, Reply>(pool, std::bind_front(method, &sessions));
  }

  std::vector<Method> Take() { return std::move(methods_); }

 private:
  Tokens& tokens_;
  Catalog& catalog_;
  Budget& memory_;
  std::vector<Method> methods_;
};

absl::Status Ping(Catalog* catalog, const Caller& /*caller*/, const v1::PingRequest& request,
                  v1::PingReply& reply) {
  reply.set_version(kVersion);
  if (request.protocol_version() == kProtocolVersion) {
    ClusterNode* node = catalog->cluster_node();
    return node == nullptr ? absl::OkStatus() : node->Introduce(reply);
  }
  return Error(Code::kUnimplemented, "ckptd ", kVersion, " speaks protocol ", kProtocolVersion,
               " and the client ", request.protocol_version(), "; upgrade ",
               request.protocol_version() < kProtocolVersion ? "the client" : "ckptd");
}

absl::Status Remove(Catalog* catalog, const Caller& caller, const v1::RemoveRequest& request,
                    v1::RemoveReply& reply) {
  if (!request.run().empty() || !request.has_id()) RETURN_IF_ERROR(CheckRunName(request.run()));
  RETURN_IF_ERROR(caller.CheckWrite(request.run()));
  if (!request.has_step() && !request.has_after() && !request.all() &&
      !Id::FromBytes(request.id())) {
    return absl::InvalidArgumentError("a removal needs a step, an id, or all");
  }
  ASSIGN_OR_RETURN(const uint64_t removed, catalog->Remove(request, caller.name));
  reply.set_removed(removed);
  return absl::OkStatus();
}

absl::Status Pin(Catalog* catalog, const Caller& caller, const v1::PinRequest& request,
                 v1::Empty& /*reply*/) {
  RETURN_IF_ERROR(CheckRunName(request.run()));
  RETURN_IF_ERROR(caller.CheckWrite(request.run()));
  RETURN_IF_ERROR(catalog->Pin(request.run(), request.step(), request.pinned()));
  LogPin(request.run(), request.step(), request.pinned(), caller.name);
  return absl::OkStatus();
}

// A follower that waits holds no thread.
void Watch(Watches* watches, const Caller& caller, const v1::WatchRequest& request, Call& call) {
  const auto answer = [&call](const absl::StatusOr<bool>& news) {
    v1::WatchReply reply;
    reply.set_news(news.value_or(false));
    call.Answer(news.status(), reply);
  };
  absl::Status allowed = CheckRunName(request.run());
  if (allowed.ok()) allowed = caller.CheckRead(request.run());
  if (!allowed.ok()) return answer(allowed);
  watches->Add(request, {[&call] { return call.cancelled(); }, answer});
}

absl::Status Survey(Catalog* catalog, const Caller& caller, const v1::SurveyRequest& /*request*/,
                    v1::SurveyReply& reply) {
  return catalog->Survey([&](const std::string& run) { return caller.MayRead(run); }, reply);
}

absl::Status Administer(Catalog* catalog, const Caller& caller,
                        const v1::AdministerRequest& request, v1::Empty& /*reply*/) {
  RETURN_IF_ERROR(caller.CheckWrite(""));
  ClusterNode* node = catalog->cluster_node();
  return node == nullptr ? NoCluster() : node->Administer(request);
}

absl::Status Disks(Catalog* catalog, Storage* storage, const Caller& caller,
                   const v1::DisksRequest& request, v1::DisksReply& reply) {
  RETURN_IF_ERROR(caller.CheckWrite(""));
  if (request.has_add()) RETURN_IF_ERROR(storage->Add(request.add()));
  if (request.change_case() != v1::DisksRequest::CHANGE_NOT_SET) {
    ASSIGN_OR_RETURN(const Directory one,
                     storage->Find(request.add() + request.retire() + request.forget()));
    if (request.has_retire()) RETURN_IF_ERROR(storage->Retire(one.path));
    if (request.has_forget()) RETURN_IF_ERROR(storage->Forget(one.path));
    Log(Level::kInfo, caller.name,
        request.has_add()      ? " added"
        : request.has_retire() ? " is retiring"
                               : " forgot",
        " the disk ", one.path);
    if (request.has_forget()) catalog->NoteDiskLost();
    reply.set_changed(one.path);
  }
  for (v1::InspectReply::Disk& one : storage->Describe()) *reply.add_disks() = std::move(one);
  return absl::OkStatus();
}

// It writes outside every quota, so it takes the right to write everything.
absl::StatusOr<DiskRates> Measure(PackStore& packs, std::atomic_flag& measuring,
                                  const Caller& caller, const v1::MeasureDisksRequest& request,
                                  const Call& call) {
  RETURN_IF_ERROR(caller.CheckWrite(""));
  if (measuring.test_and_set()) {
    return absl::UnavailableError("the server's disks are being measured already");
  }
  absl::StatusOr<DiskRates> rates =
      MeasureDisks(packs, std::min(request.bytes(), kMaxTensorBytes),
                   std::min(absl::Milliseconds(request.limit_ms()), absl::Seconds(15)),
                   [&call] { return !call.cancelled(); });
  measuring.clear();
  return rates;
}

}  // namespace

std::vector<Method> ControlMethods(Tokens& tokens, Sessions& sessions, Watches& watches,
                                   Catalog& catalog, Storage& storage, Budget& memory,
                                   std::function<v1::InspectReply()> inspect) {
  Table table(tokens, catalog, memory);
  table.Add<v1::PingRequest, v1::PingReply>(Pool::kNone, std::bind_front(Ping, &catalog));
  table.Add(Pool::kNone, sessions, &Sessions::Renew);
  table.Add(Pool::kNone, sessions, &Sessions::End);
  table.Add(Pool::kDeclarations, sessions, &Sessions::Declare);
  table.Add(Pool::kGeneral, sessions, &Sessions::BeginSave);
  table.Add(Pool::kGeneral, sessions, &Sessions::Find);
  table.Add(Pool::kGeneral, sessions, &Sessions::ReadManifest);
  table.Add(Pool::kGeneral, sessions, &Sessions::BringBack);
  table.Add(Pool::kChanges, sessions, &Sessions::Assess);
  table.Add(Pool::kGeneral, sessions, &Sessions::List);
  table.Add(Pool::kGeneral, sessions, &Sessions::BeginProbe);
  table.Add(Pool::kGeneral, sessions, &Sessions::Locate);
  table.Add(Pool::kGeneral, sessions, &Sessions::Attach);
  table.Add(Pool::kGeneral, sessions, &Sessions::Overview);
  table.Add<v1::InspectRequest, v1::InspectReply>(
      Pool::kGeneral,
      [inspect = std::move(inspect)](const Caller&, const auto&, v1::InspectReply& reply) {
        reply = inspect();
        return absl::OkStatus();
      });
  table.Add<v1::SurveyRequest, v1::SurveyReply>(Pool::kGeneral, std::bind_front(Survey, &catalog));
  table.Add<v1::TryArchiveRequest, v1::Empty>(
      Pool::kArchive,
      [&catalog](const Caller&, const auto&, auto&) { return catalog.TryArchive(); });
  table.Add<v1::AdministerRequest, v1::Empty>(Pool::kGeneral,
                                              std::bind_front(Administer, &catalog));
  table.Add<v1::DisksRequest, v1::DisksReply>(Pool::kChanges,
                                              std::bind_front(Disks, &catalog, &storage));
  table.Add<v1::RemoveRequest, v1::RemoveReply>(Pool::kChanges, std::bind_front(Remove, &catalog));
  table.Add<v1::PinRequest, v1::Empty>(Pool::kChanges, std::bind_front(Pin, &catalog));
  table.AddCall<v1::WatchRequest>(Pool::kNone, std::bind_front(Watch, &watches));
  // A rank that waits for the others holds no thread.
  table.AddCall<v1::SealRequest>(
      Pool::kGeneral,
      [&sessions](const Caller& caller, const v1::SealRequest& request, Call& call) {
        sessions.Seal(caller, request,
                      [&call, asking = request.inquiry()](const absl::Status& outcome) {
                        v1::SealReply reply;
                        reply.set_lost(asking && outcome == SessionGone());
                        call.Answer(reply.lost() ? absl::OkStatus() : outcome, reply);
                      });
      });
  table.AddCall<v1::MeasureDisksRequest>(
      Pool::kGeneral,
      [&packs = storage.packs(), measuring = std::make_shared<std::atomic_flag>()](
          const Caller& caller, const v1::MeasureDisksRequest& request, Call& call) {
        const absl::StatusOr<DiskRates> rates = Measure(packs, *measuring, caller, request, call);
        v1::MeasureDisksReply reply;
        reply.set_write_bytes_per_second(rates.ok() ? rates->write : 0);
        reply.set_read_bytes_per_second(rates.ok() ? rates->read : 0);
        call.Answer(rates.status(), reply);
      });
  return table.Take();
}

}  // namespace ckptd::server
