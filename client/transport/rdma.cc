// Links over RDMA: one-sided WRITEs from, and READs into, the caller's own memory.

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
#include "client/rdma/path_lookup.h"
#include "client/rdma/registrar.h"
#include "client/transport/transport.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/rdma/queue_pair.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

class RdmaLink final : public Link {
 public:
  RdmaLink(std::unique_ptr<QueuePair> pair, v1::Welcome lane, const WaitLimits& limits,
           Registrar::Token use)
      : use_(std::move(use)), pair_(std::move(pair)), lane_(std::move(lane)), limits_(limits) {}

  uint32_t slots() const override { return lane_.slots(); }

  absl::Status Send(const v1::Request& request, std::span<const SlotSegment> segments) override {
    RETURN_IF_ERROR(pair_->Write(Transfers(request.slot(), segments), limits_));
    return pair_->Send(request.SerializeAsString(), limits_);
  }

  absl::StatusOr<v1::Reply> Receive() override {
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<std::string> message, pair_->Receive(limits_));
      if (!message) return Silence(limits_);
      ASSIGN_OR_RETURN(v1::Reply reply, ParseLinkMessage<v1::Reply>(*message));
      if (!reply.others_wait() || !std::exchange(lingers_, false)) return reply;
    }
  }

  // A new connection takes milliseconds at both ends. With nothing asked, only the notice can come.
  bool MayLinger() override {
    if (!lingers_) return false;
    const auto message = pair_->Receive({absl::ZeroDuration(), limits_.cancel});
    return lingers_ = message.ok() && !message->has_value();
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

  const Registrar::Token use_;
  const std::unique_ptr<QueuePair> pair_;
  const v1::Welcome lane_;
  const WaitLimits limits_;
  bool lingers_ = lane_.notifies();
};

class RdmaTransport final : public Transport {
 public:
  RdmaTransport(Rail rail, Registrar& registrar, Registrar::Nic& nic)
      : rail_(std::move(rail)), registrar_(registrar), nic_(nic) {}

  // The NIC needs only one, but each lane checks its digests on one core.
  size_t links() const override { return 4; }

  absl::StatusOr<std::unique_ptr<Link>> Connect(const WaitLimits& limits) override {
    Registrar::Token use = registrar_.Use(nic_);
    ASSIGN_OR_RETURN(FoundPath path, LookUpPath(rail_, limits));
    ASSIGN_OR_RETURN(std::unique_ptr<QueuePair> pair,
                     QueuePair::Create(std::move(path.channel), std::move(path.id),
                                       Registrar::DomainOf(nic_).get()));
    v1::Hello hello;
    hello.set_lingers(true);
    ASSIGN_OR_RETURN(const CmEvent answer, pair->Connect(HelloFor(rail_.endpoint, hello), limits));
    ASSIGN_OR_RETURN(v1::Welcome lane, ParseWelcome(answer.message));
    return std::make_unique<RdmaLink>(std::move(pair), std::move(lane), limits, std::move(use));
  }

  absl::Status CheckReaches(Memory& memory) override {
    return Registrar::CheckReaches(nic_, memory);
  }

  absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> bytes,
                                                 uint64_t slot_offset) override {
    ASSIGN_OR_RETURN(std::vector<RegisteredBytes> reached, registrar_.Reach(nic_, memory, bytes));
    std::vector<SlotSegment> segments;
    for (RegisteredBytes& one : reached) {
      segments.push_back({one.bytes, slot_offset, one.key, std::move(one.registration)});
      slot_offset += one.bytes.size();
    }
    return segments;
  }

  std::set<std::string> registrations() const override {
    return Registrar::DomainOf(nic_).registrations();
  }

 private:
  const Rail rail_;
  Registrar& registrar_;
  Registrar::Nic& nic_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewRdmaTransport(Rail rail, Registrar& registrar) {
  ASSIGN_OR_RETURN(Registrar::Nic* const nic, registrar.NicOf(rail.nic));
  return std::make_unique<RdmaTransport>(std::move(rail), registrar, *nic);
}

}  // namespace ckptd::client
