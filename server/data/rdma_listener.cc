// Accepting links over RDMA, on devices that come and go.

#include <poll.h>
#include <sys/socket.h>
#include <algorithm>
#include <cerrno>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/net/link_messages.h"
#include "common/rdma/ports.h"
#include "common/status.h"
#include "common/wait.h"
#include "server/data/listener.h"
#include "server/data/rdma_link.h"

namespace ckptd::server {
namespace {

constexpr absl::Duration kScanInterval = absl::Seconds(1);

class RdmaListener final : public Listener {
 public:
  RdmaListener(RdmaSettings settings, std::unique_ptr<Event> stop, Admit admit, Lanes& lanes)
      : settings_(std::move(settings)),
        stop_(std::move(stop)),
        admit_(std::move(admit)),
        lanes_(lanes) {
    Scan();
    thread_ = std::jthread([this] { Run(); });
  }
  ~RdmaListener() override { stop_->Set(); }

  std::vector<v1::Endpoint> endpoints() const override {
    const absl::MutexLock lock(&mutex_);
    return endpoints_;
  }

  void Describe(v1::InspectReply& reply) const override {
    const absl::MutexLock lock(&mutex_);
    reply.set_why_no_rdma(why_none_);
    reply.mutable_lacking_arp_ignore()->Add(lacking_arp_ignore_.begin(), lacking_arp_ignore_.end());
  }

 private:
  struct Listening {
    RdmaPort port;
    std::shared_ptr<LaneRegions> regions;  // The same for all of a device.
    CmId id;
  };

  static bool IsSame(const RdmaPort& a, const RdmaPort& b) {
    return a.context == b.context && a.number == b.number &&
           a.interface.address.Numeric().host == b.interface.address.Numeric().host;
  }

  void Run() {
    for (absl::Time scan_at = SteadyNow() + kScanInterval; !stop_->is_set();) {
      pollfd events{.fd = channel_ == nullptr ? -1 : channel_->fd, .events = POLLIN};
      const bool ready = Poll({&events, 1}, {scan_at - SteadyNow(), stop_.get()}).value_or(false);
      if (const auto event = ready ? TakeCmEvent(channel_.get()) : nullptr) {
        Handle(*event);
      } else if (ready) {  // What fails for lack of memory or descriptors would fail again at once.
        Poll({}, {absl::Milliseconds(20), stop_.get()}).IgnoreError();
      }
      if (SteadyNow() < scan_at) continue;
      Scan();
      scan_at = SteadyNow() + kScanInterval;
    }
  }

  void Handle(const CmEvent& event) {
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      CmId id(event.id);
      if (const absl::Status heard = Hear(event, id); !heard.ok()) RejectRdmaLink(id.get(), heard);
      return;
    }
    // The device has gone, or the address has moved. The next scan finds what there is instead.
    listening_.remove_if([&](const Listening& one) {
      if (one.id.get() != event.id) return false;
      LogAsyncEvents(one.port.context);
      Log(Level::kWarning, one.port.name(), " reports: ", Cm().rdma_event_str(event.type));
      return lost_device_ = true;
    });
    Publish(absl::UnavailableError("its RDMA devices have gone"));
  }

  absl::Status Hear(const CmEvent& event, CmId& id) {
    ASSIGN_OR_RETURN(const v1::Hello hello, ParseLinkMessage<v1::Hello>(event.message));
    if (hello.ticket().empty()) return absl::CancelledError("heard");  // A client probes the rail.
    std::shared_ptr<LaneRegions> regions = RegionsOf(id->verbs);
    if (regions == nullptr) return absl::UnavailableError("the server no longer uses that device");
    ASSIGN_OR_RETURN(std::weak_ptr<const Grant> grant, admit_(hello));
    absl::StatusOr<EventChannel> own = OpenEventChannel();
    if (!own.ok()) return absl::UnavailableError("the server is out of descriptors; try again");
    if (Cm().rdma_migrate_id(id.get(), own->get()) != 0) {
      return VerbsError(errno, "hand a connection over", id->verbs);
    }
    lanes_.Enqueue(NewRdmaLink(std::move(regions), *std::move(own), std::move(id), event.reads_in,
                               hello.lingers()),
                   std::move(grant));
    return absl::OkStatus();
  }

  std::shared_ptr<LaneRegions> RegionsOf(const ibv_context* device) const {
    const auto found = std::ranges::find(listening_, device,
                                         [](const Listening& one) { return one.port.context; });
    return found == listening_.end() ? nullptr : found->regions;
  }

  // A port that is down keeps its listener, so that sessions from before can use it again.
  void Scan() {
    // This has librdmacm close the devices that have gone. Some drivers wait for that.
    if (lost_device_) {
      if (ibv_context** devices = Cm().rdma_get_devices(nullptr)) Cm().rdma_free_devices(devices);
    }
    const absl::StatusOr<std::vector<RdmaPort>> ports = FindRdmaPorts(settings_.devices);
    absl::Status trouble = ports.status();
    for (Listening& one : listening_) {
      LogAsyncEvents(one.port.context);
      one.port.active = false;
    }
    for (const RdmaPort& port : ports.value_or(std::vector<RdmaPort>())) {
      const auto known = std::ranges::find_if(
          listening_, [&](const Listening& one) { return IsSame(one.port, port); });
      trouble.Update(port.CheckUsable());
      if (known != listening_.end()) {
        known->port = port;
      } else if (port.CheckUsable().ok()) {
        trouble.Update(Listen(port));
      }
    }
    Publish(trouble);
  }

  absl::Status Listen(const RdmaPort& port) {
    if (channel_ == nullptr) {
      ASSIGN_OR_RETURN(channel_, OpenEventChannel());
    }
    ASSIGN_OR_RETURN(CmId id, CreateCmId(channel_.get()));
    Address address = port.interface.address;
    if (Cm().rdma_bind_addr(id.get(), address.get()) != 0 ||
        Cm().rdma_listen(id.get(), SOMAXCONN) != 0)
      return VerbsError(errno, "listen", port.context);
    std::shared_ptr<LaneRegions> regions = RegionsOf(port.context);
    if (regions == nullptr) regions = std::make_shared<LaneRegions>(port);
    listening_.push_back({port, std::move(regions), std::move(id)});
    return absl::OkStatus();
  }

  // `trouble` says why there is no endpoint, if there is none.
  void Publish(const absl::Status& trouble) {
    std::vector<v1::Endpoint> endpoints;
    std::vector<RdmaPort> ports;
    for (const Listening& one : listening_) {
      if (!one.port.active) continue;
      ports.push_back(one.port);
      endpoints.push_back(EndpointOf(one));
    }
    const std::string why_none(endpoints.empty() ? trouble.message() : "");
    const std::vector<std::string> lacking = InterfacesLackingArpIgnore(ports);
    const absl::MutexLock lock(&mutex_);
    endpoints_ = std::move(endpoints);
    if (std::exchange(why_none_, why_none) != why_none && !why_none.empty())
      Log(Level::kInfo, "no rdma links: ", why_none);
    if (std::exchange(lacking_arp_ignore_, lacking) != lacking && !lacking.empty()) {
      Log(Level::kWarning, "rdma links may be refused at random, since ",
          absl::StrJoin(lacking, " and "), " may answer ARP for an RDMA port on the same subnet; ",
          kArpIgnoreFix);
    }
  }

  v1::Endpoint EndpointOf(const Listening& one) const {
    const HostPort where = Address(rdma_get_local_addr(one.id.get())).Numeric();
    v1::Endpoint endpoint;
    endpoint.set_transport(kRdma);
    endpoint.set_host(where.host);
    endpoint.set_port(where.port);
    endpoint.set_gigabits(one.port.pci.gigabits);
    endpoint.set_device(one.port.name());
    endpoint.set_fabric(one.port.fabric);
    endpoint.set_mtu(one.port.mtu);
    if (settings_.tos) endpoint.set_tos(*settings_.tos);
    return endpoint;
  }

  const RdmaSettings settings_;
  const std::unique_ptr<Event> stop_;
  const Admit admit_;
  Lanes& lanes_;
  // These three are the thread's.
  EventChannel channel_;
  std::list<Listening> listening_;
  bool lost_device_ = false;

  mutable absl::Mutex mutex_;
  std::vector<v1::Endpoint> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::string why_none_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> lacking_arp_ignore_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> ListenRdma(RdmaSettings settings, Admit admit,
                                                     Lanes& lanes) {
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  return std::make_unique<RdmaListener>(std::move(settings), std::move(stop), std::move(admit),
                                        lanes);
}

}  // namespace ckptd::server
