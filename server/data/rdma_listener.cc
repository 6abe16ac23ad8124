// Links over RDMA: the client writes and reads the slots itself, and the server only answers.

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/names.h"
#include "common/net/address.h"
#include "common/net/link_messages.h"
#include "common/rdma/queue_pair.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"
#include "server/data/listener.h"

namespace ckptd::server {
namespace {

// Each lane's slots, registered once with each device that a link has come by. A key works from
// every queue pair of its protection domain, so no two lanes share a domain.
class LaneRegions {
 public:
  struct Region {
    ProtectionDomain domain;
    MemoryRegion memory;
  };

  absl::StatusOr<const Region*> Get(ibv_context* device, std::span<std::byte> slots) {
    const std::pair key(device, slots.data());
    const absl::MutexLock lock(&mutex_);
    if (!regions_.contains(key)) {
      Region region;
      ASSIGN_OR_RETURN(region.domain, AllocateDomain(device));
      ASSIGN_OR_RETURN(region.memory,
                       RegisterMemory(region.domain.get(), slots,
                                      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                          IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
      regions_[key] = std::move(region);
    }
    return &regions_[key];
  }

 private:
  absl::Mutex mutex_;
  std::map<std::pair<ibv_context*, std::byte*>, Region> regions_ ABSL_GUARDED_BY(mutex_);
};

void Reject(rdma_cm_id* id, const absl::Status& why) {
  const std::string data = AsPrivateData(Refusal(why));
  Cm().rdma_reject(id, data.data(), static_cast<uint8_t>(data.size()));
}

class RdmaLink final : public Link {
 public:
  RdmaLink(std::shared_ptr<LaneRegions> regions, EventChannel channel, CmId id, uint8_t reads_in)
      : regions_(std::move(regions)),
        channel_(std::move(channel)),
        id_(std::move(id)),
        reads_in_(reads_in),
        near_cpus_(NicOf(*id_).near_cpus) {}

  const char* transport() const override { return kRdma; }

  std::optional<int> near_cpu() const override {
    return near_cpus_.empty() ? std::nullopt : std::optional(near_cpus_[0]);
  }

  absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> lane,
                                                       const WaitLimits& limits) override {
    const std::span<std::byte> slots = lane->bytes();
    const absl::StatusOr<const LaneRegions::Region*> region = regions_->Get(id_->verbs, slots);
    if (!region.ok()) {
      Log(Level::kError, region.status().message());
      Reject(id_.get(), Annotate(region.status(), "ckptd"));
      return region.status();
    }
    ASSIGN_OR_RETURN(
        pair_, QueuePair::Create(std::move(channel_), std::move(id_), (*region)->domain.get()));
    v1::Welcome welcome;
    welcome.set_slots(slots.size() / kSlotBytes);
    welcome.set_address(reinterpret_cast<uintptr_t>(slots.data()));
    welcome.set_rkey((*region)->memory->rkey);
    RETURN_IF_ERROR(pair_->Accept(welcome.SerializeAsString(), reads_in_, limits));
    return lane;
  }

  absl::StatusOr<std::optional<std::string>> Receive(const WaitLimits& limits,
                                                     int wake_fd) override {
    return pair_->Receive(limits, wake_fd);
  }

  absl::Status Send(const Answer& answer, const WaitLimits& limits) override {
    return pair_->Send(answer.reply.SerializeAsString(), limits);
  }

 private:
  const std::shared_ptr<LaneRegions> regions_;
  EventChannel channel_;  // These two go to the queue pair.
  CmId id_;
  const uint8_t reads_in_;
  const std::vector<int> near_cpus_;
  std::unique_ptr<QueuePair> pair_;
};

class RdmaListener final : public Listener {
 public:
  RdmaListener(EventChannel channel, std::vector<CmId> ids, std::unique_ptr<Event> stop,
               Admit admit, Lanes& lanes)
      : channel_(std::move(channel)),
        ids_(std::move(ids)),
        stop_(std::move(stop)),
        admit_(std::move(admit)),
        lanes_(lanes),
        thread_([this] { Run(); }) {}
  ~RdmaListener() override { stop_->Set(); }

  std::vector<v1::Endpoint> endpoints() const override {
    std::vector<v1::Endpoint> endpoints;
    for (const CmId& id : ids_) {
      const HostPort where = Address(rdma_get_local_addr(id.get())).Numeric();
      v1::Endpoint& endpoint = endpoints.emplace_back();
      endpoint.set_transport(kRdma);
      endpoint.set_host(where.host);
      endpoint.set_port(where.port);
      endpoint.set_gigabits(NicOf(*id).gigabits);
    }
    return endpoints;
  }

 private:
  void Run() {
    while (!stop_->is_set()) {
      const absl::StatusOr<CmEvent> event =
          AwaitCmEvent(channel_.get(), {absl::Hours(1), stop_.get()});
      // What fails for lack of memory or descriptors would fail again at once.
      if (!event.ok() && !stop_->is_set()) absl::SleepFor(absl::Milliseconds(20));
      if (!event.ok() || event->type != RDMA_CM_EVENT_CONNECT_REQUEST) continue;
      CmId id(event->id);
      if (const absl::Status heard = Hear(*event, id); !heard.ok()) Reject(id.get(), heard);
    }
  }

  absl::Status Hear(const CmEvent& event, CmId& id) {
    ASSIGN_OR_RETURN(const v1::Hello hello, ParseLinkMessage<v1::Hello>(event.message));
    ASSIGN_OR_RETURN(std::weak_ptr<const Grant> grant, admit_(hello));
    absl::StatusOr<EventChannel> own = OpenEventChannel();
    if (!own.ok()) return absl::UnavailableError("the server is out of descriptors; try again");
    if (Cm().rdma_migrate_id(id.get(), own->get()) != 0) {
      return VerbsError(errno, "hand a connection over", id->verbs);
    }
    lanes_.Enqueue(
        std::make_unique<RdmaLink>(regions_, *std::move(own), std::move(id), event.reads_in),
        std::move(grant));
    return absl::OkStatus();
  }

  const std::shared_ptr<LaneRegions> regions_ = std::make_shared<LaneRegions>();
  const EventChannel channel_;
  const std::vector<CmId> ids_;
  const std::unique_ptr<Event> stop_;
  const Admit admit_;
  Lanes& lanes_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> ListenRdma(const std::vector<InterfaceAddress>& addresses,
                                                     Admit admit, Lanes& lanes) {
  ASSIGN_OR_RETURN(EventChannel channel, OpenEventChannel());
  std::vector<CmId> ids;
  for (auto [address, mask] : addresses) {
    ASSIGN_OR_RETURN(CmId id, CreateCmId(channel.get()));
    if (Cm().rdma_bind_addr(id.get(), address.get()) != 0 || id->verbs == nullptr) continue;
    if (Cm().rdma_listen(id.get(), SOMAXCONN) != 0) return VerbsError(errno, "listen", id->verbs);
    ids.push_back(std::move(id));
  }
  if (ids.empty()) return absl::UnavailableError("no RDMA device has an IP address");
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  return std::make_unique<RdmaListener>(std::move(channel), std::move(ids), std::move(stop),
                                        std::move(admit), lanes);
}

}  // namespace ckptd::server
