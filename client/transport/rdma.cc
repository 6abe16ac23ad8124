// Links over RDMA: one-sided WRITEs from, and READs into, the caller's own memory.

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/registrar.h"
#include "client/transport/transport.h"
#include "common/limits.h"
#include "common/net/address.h"
#include "common/net/link_messages.h"
#include "common/rdma/queue_pair.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

constexpr int kResolveMilliseconds = 2000;

struct Path {
  EventChannel channel;
  CmId id;
};

// Finds the local device that reaches the endpoint, and the path to it.
absl::StatusOr<Path> FindRoute(const v1::Endpoint& endpoint, std::optional<Address> source,
                               const WaitLimits& limits) {
  Path route;
  ASSIGN_OR_RETURN(route.channel, OpenEventChannel());
  ASSIGN_OR_RETURN(route.id, CreateCmId(route.channel.get()));
  ASSIGN_OR_RETURN(std::vector<Address> addresses, Resolve(AddressOf(endpoint)));
  const auto finish = [&](int started, rdma_cm_event_type wanted) {
    if (started != 0) return VerbsError(errno, "find an RDMA route", nullptr);
    ASSIGN_OR_RETURN(const CmEvent event, AwaitCmEvent(route.channel.get(), limits));
    if (event.type == wanted) return absl::OkStatus();
    return VerbsError(-event.status, "find an RDMA route", nullptr);
  };
  rdma_cm_id* id = route.id.get();
  RETURN_IF_ERROR(finish(Cm().rdma_resolve_addr(id, source ? source->get() : nullptr,
                                                addresses[0].get(), kResolveMilliseconds),
                         RDMA_CM_EVENT_ADDR_RESOLVED));
  RETURN_IF_ERROR(
      finish(Cm().rdma_resolve_route(id, kResolveMilliseconds), RDMA_CM_EVENT_ROUTE_RESOLVED));
  return route;
}

class RdmaLink final : public Link {
 public:
  RdmaLink(std::unique_ptr<QueuePair> pair, v1::Welcome lane, const WaitLimits& limits)
      : pair_(std::move(pair)), lane_(std::move(lane)), limits_(limits) {}

  uint32_t slots() const override { return lane_.slots(); }

  absl::Status Send(const v1::Request& request, std::span<const SlotSegment> segments) override {
    RETURN_IF_ERROR(pair_->Write(Transfers(request.slot(), segments), limits_));
    return pair_->Send(request.SerializeAsString(), limits_);
  }

  absl::StatusOr<v1::Reply> Receive() override {
    ASSIGN_OR_RETURN(const std::optional<std::string> message, pair_->Receive(limits_));
    if (!message) return Silence(limits_);
    return ParseLinkMessage<v1::Reply>(*message);
  }

  absl::Status Fetch(uint32_t slot, std::span<const SlotSegment> segments) override {
    return pair_->Read(Transfers(slot, segments), limits_);
  }

 private:
  // Parts that follow each other at both ends become one transfer.
  std::vector<QueuePair::WorkRequest> Transfers(uint32_t slot,
                                                std::span<const SlotSegment> segments) const {
    std::vector<QueuePair::WorkRequest> transfers;
    for (const SlotSegment& segment : segments) {
      const uint64_t remote = lane_.address() + slot * kSlotBytes + segment.slot_offset;
      QueuePair::WorkRequest* last = transfers.empty() ? nullptr : &transfers.back();
      if (last != nullptr && last->lkey == segment.key &&
          last->remote + last->local.size() == remote &&
          last->local.data() + last->local.size() == segment.bytes.data()) {
        last->local = {last->local.data(), last->local.size() + segment.bytes.size()};
      } else {
        transfers.push_back({segment.bytes, segment.key, remote, lane_.rkey()});
      }
    }
    return transfers;
  }

  const std::unique_ptr<QueuePair> pair_;
  const v1::Welcome lane_;
  const WaitLimits limits_;
};

class RdmaTransport final : public Transport {
 public:
  RdmaTransport(v1::Endpoint endpoint, std::optional<Address> source,
                std::shared_ptr<const void> library, ProtectionDomain domain,
                uint64_t max_region_bytes, const MemoryRanges& memory_ranges)
      : endpoint_(std::move(endpoint)),
        source_(source),
        library_(std::move(library)),
        domain_(std::move(domain)),
        registrar_(domain_.get(), max_region_bytes, memory_ranges) {}

  // The NIC needs only one, but each lane checks its digests on one core.
  size_t links() const override { return 4; }

  absl::StatusOr<std::unique_ptr<Link>> Connect(const WaitLimits& limits) override {
    ASSIGN_OR_RETURN(Path route, FindRoute(endpoint_, source_, limits));
    if (route.id->verbs != domain_->context) {
      return absl::UnavailableError("the route has moved to another RDMA device");
    }
    ASSIGN_OR_RETURN(
        std::unique_ptr<QueuePair> pair,
        QueuePair::Create(std::move(route.channel), std::move(route.id), domain_.get()));
    ASSIGN_OR_RETURN(const CmEvent answer, pair->Connect(HelloFor(endpoint_), limits));
    ASSIGN_OR_RETURN(v1::Welcome lane, ParseWelcome(answer.message));
    return std::make_unique<RdmaLink>(std::move(pair), std::move(lane), limits);
  }

  absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> bytes,
                                                 uint64_t slot_offset) override {
    return registrar_.Reach(memory, bytes, slot_offset);
  }

  std::set<std::string> registrations() const override { return registrar_.registrations(); }

 private:
  const v1::Endpoint endpoint_;
  const std::optional<Address> source_;
  const std::shared_ptr<const void> library_;  // Keeps the device open.
  const ProtectionDomain domain_;
  Registrar registrar_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewRdmaTransport(v1::Endpoint endpoint,
                                                            std::optional<Address> source,
                                                            const MemoryRanges& memory_ranges,
                                                            const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const Path route, FindRoute(endpoint, source, limits));
  ibv_context* device = route.id->verbs;
  ibv_device_attr attributes{};
  if (const int error = ibv_query_device(device, &attributes)) {
    return VerbsError(error, "query the limits", device);
  }
  ASSIGN_OR_RETURN(ProtectionDomain domain, AllocateDomain(device));
  ASSIGN_OR_RETURN(std::shared_ptr<const void> library, HoldCm());
  return std::make_unique<RdmaTransport>(std::move(endpoint), source, std::move(library),
                                         std::move(domain), attributes.max_mr_size, memory_ranges);
}

}  // namespace ckptd::client
