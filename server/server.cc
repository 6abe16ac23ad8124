#include "server/server.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/log.h"
#include "common/names.h"
#include "common/status.h"
#include "common/topology.h"
#include "server/catalog/catalog.h"
#include "server/control/service.h"
#include "server/control/sessions.h"
#include "server/data/lanes.h"
#include "server/data/listener.h"
#include "server/store/directories.h"
#include "server/store/packs.h"

namespace ckptd::server {
namespace {

constexpr absl::Duration kChoreInterval = absl::Milliseconds(100);

// A server that listens on loopback stays there. Any other offers all of its RDMA devices, since
// they seldom carry the control plane's address.
absl::StatusOr<std::unique_ptr<Listener>> OfferRdma(const Address& control, const Admit& admit,
                                                    Lanes& lanes) {
  if (control.IsLoopback()) return absl::UnavailableError("ckptd listens on loopback only");
  return ListenRdma(InterfaceAddresses(), admit, lanes);
}

class Assembly final : public Server {
 public:
  ~Assembly() override {
    if (sessions_ != nullptr) sessions_->Close();
    stop_.Notify();
  }

  absl::Status Start(Disk& disk, const ServerOptions& options) {
    ASSIGN_OR_RETURN(const std::vector<Address> addresses,
                     Resolve({options.listen.host, options.data_port}));
    // Of a name such as localhost, the address that clients are most likely to have.
    const Address& data = *std::ranges::min_element(
        addresses, {}, [](const Address& address) { return address.get()->sa_family != AF_INET; });
    if (!data.IsLoopback() && !options.insecure) {
      return Error(Code::kPermissionDenied, "anyone who can reach ", options.listen.ToString(),
                   " could read and remove checkpoints; pass --insecure to allow that");
    }

    ASSIGN_OR_RETURN(directories_, Directories::Open(disk, options.data_directories));
    ASSIGN_OR_RETURN(packs_, Packs::Open(disk, directories_.packs()));
    ASSIGN_OR_RETURN(catalog_, Catalog::Open(disk, directories_.manifests(), *packs_,
                                             {options.clock, options.lease, options.reference_age,
                                              options.cache_bytes}));
    ASSIGN_OR_RETURN(lanes_, Lanes::Start(disk, {options.lanes, options.turn, options.lease,
                                                 Topology().Nodes()}));
    sessions_ =
        std::make_unique<Sessions>(*catalog_, *packs_, *lanes_, options.clock, options.lease);
    RETURN_IF_ERROR(Listen(data, options.local_links));
    ASSIGN_OR_RETURN(control_, ServeControl({data.Numeric().host, options.listen.port}, *sessions_,
                                            *catalog_, *packs_));
    address_ = {options.listen.host, control_->port()};

    // Apart, so that a slow deletion delays no deadline.
    Repeat([this] { sessions_->Tick(); });
    Repeat([this] { catalog_->Tidy(); });
    return absl::OkStatus();
  }

  HostPort address() const override { return address_; }

 private:
  absl::Status Listen(const Address& data, bool local_links) {
    const Admit admit = [this](const v1::Hello& hello) { return sessions_->Admit(hello); };
    const auto offer = [this](const char* kind,
                              absl::StatusOr<std::unique_ptr<Listener>> listener) {
      if (listener.ok()) return listeners_.push_back(*std::move(listener));
      Log(Level::kInfo, "no ", kind, " links: ", listener.status().message());
    };
    if (local_links) offer("shm or gds", ListenLocal(admit, *lanes_));
    offer(kRdma, OfferRdma(data, admit, *lanes_));
    ASSIGN_OR_RETURN(listeners_.emplace_back(), ListenTcp(data, admit, *lanes_));
    for (const std::unique_ptr<Listener>& listener : listeners_) {
      std::vector<v1::Endpoint> endpoints = listener->endpoints();
      for (v1::Endpoint& endpoint : endpoints) {
        endpoint.set_in_memory(packs_->in_memory());
        Log(Level::kInfo, endpoint.transport(), " links on ",
            endpoint.host().empty() ? data.Numeric().host : endpoint.host(),
            endpoint.port() == 0 ? "" : absl::StrCat(" port ", endpoint.port()));
      }
      sessions_->Offer(endpoints);
    }
    return absl::OkStatus();
  }

  void Repeat(std::function<void()> chore) {
    chores_.emplace_back([this, chore = std::move(chore)] {
      while (!stop_.WaitForNotificationWithTimeout(kChoreInterval)) chore();
    });
  }

  // Each may use those above it.
  Directories directories_;
  std::unique_ptr<Packs> packs_;
  std::unique_ptr<Catalog> catalog_;
  std::unique_ptr<Lanes> lanes_;
  std::unique_ptr<Sessions> sessions_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::unique_ptr<ControlServer> control_;
  HostPort address_;
  absl::Notification stop_;
  std::vector<std::jthread> chores_;
};

}  // namespace

uint64_t QuarterOfMemory() { return sysconf(_SC_PHYS_PAGES) / 4 * sysconf(_SC_PAGESIZE); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Disk& disk, const ServerOptions& options) {
  auto server = std::make_unique<Assembly>();
  RETURN_IF_ERROR(server->Start(disk, options));
  return server;
}

}  // namespace ckptd::server
