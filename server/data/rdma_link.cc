#include "server/data/rdma_link.h"

#include <optional>
#include <string>

#include "common/limits.h"
#include "common/log.h"
#include "common/net/link_messages.h"
#include "common/rdma/queue_pair.h"
#include "server/data/listener.h"

namespace ckptd::server {
namespace {

class RdmaLink final : public Link {
 public:
  RdmaLink(std::shared_ptr<LaneRegions> regions, EventChannel channel, CmId id, uint8_t reads_in,
           bool lingers)
      : regions_(std::move(regions)),
        channel_(std::move(channel)),
        id_(std::move(id)),
        reads_in_(reads_in),
        lingers_(lingers) {}

  const char* transport() const override { return kRdma; }

  std::optional<int> near_cpu() const override {
    const std::vector<int>& cpus = regions_->port().pci.near_cpus;
    return cpus.empty() ? std::nullopt : std::optional(cpus[0]);
  }

  bool lingers() const override { return lingers_; }

  absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> lane,
                                                       const WaitLimits& limits) override {
    const std::span<std::byte> slots = lane->bytes();
    const absl::StatusOr<const LaneRegions::Region*> region = regions_->Get(slots);
    if (!region.ok()) {
      Log(Level::kError, region.status().message());
      RejectRdmaLink(id_.get(), Annotate(region.status(), "ckptd"));
      return region.status();
    }
    ASSIGN_OR_RETURN(
        pair_, QueuePair::Create(std::move(channel_), std::move(id_), (*region)->domain.get()));
    v1::Welcome welcome;
    welcome.set_slots(slots.size() / kSlotBytes);
    welcome.set_address(reinterpret_cast<uintptr_t>(slots.data()));
    welcome.set_rkey((*region)->memory->rkey);
    welcome.set_notifies(lingers_);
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
  const bool lingers_;
  std::unique_ptr<QueuePair> pair_;
};

}  // namespace

absl::StatusOr<const LaneRegions::Region*> LaneRegions::Get(std::span<std::byte> slots) {
  const absl::MutexLock lock(&mutex_);
  if (!regions_.contains(slots.data())) {
    Region region;
    ASSIGN_OR_RETURN(region.domain, AllocateDomain(port_.context));
    ASSIGN_OR_RETURN(region.memory,
                     RegisterMemory(region.domain.get(), slots,
                                    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
    regions_[slots.data()] = std::move(region);
  }
  return &regions_[slots.data()];
}

std::unique_ptr<Link> NewRdmaLink(std::shared_ptr<LaneRegions> regions, EventChannel channel,
                                  CmId id, uint8_t reads_in, bool lingers) {
  return std::make_unique<RdmaLink>(std::move(regions), std::move(channel), std::move(id), reads_in,
                                    lingers);
}

void RejectRdmaLink(rdma_cm_id* id, const absl::Status& why) {
  const std::string data = AsPrivateData(Refusal(why));
  Cm().rdma_reject(id, data.data(), static_cast<uint8_t>(data.size()));
}

}  // namespace ckptd::server
