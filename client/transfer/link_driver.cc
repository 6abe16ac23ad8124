#include "client/transfer/link_driver.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/layout/shard.h"
#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// How long an idle link keeps its lane, in case the planner has more. In a cluster it is less,
// since the more may well be for another node.
constexpr absl::Duration kLinger = absl::Milliseconds(100);

absl::Status Mismatch(const Batch& batch, size_t piece) {
  const std::string name = NameOf(*batch.shards[piece]);
  if (batch.request.kind() == v1::Request::PUT) {
    return Error(Code::kAborted, name,
                 " changed before it was captured; wait for that before writing to the state");
  }
  return Error(Code::kDataLoss, name,
               " does not match its digests where it landed; does something else write to its "
               "memory, or does it overlap another view?");
}

}  // namespace

Pump::Pump(std::unique_ptr<Link> link, Route& route, Backlog& backlog, MemoryMap& memories)
    : link_(std::move(link)),
      route_(route),
      backlog_(backlog),
      memories_(memories),
      loads_(link_->slots()) {}

Pump::~Pump() {
  link_.reset();
  for (std::unique_ptr<Load>& load : loads_) {
    if (load == nullptr) continue;
    Batch batch = std::move(load->batch());
    load.reset();
    // A file that cuFile refuses is for another transport to get round.
    if (!batch.request.direct()) batch.broke_on.push_back(&route_);
    batch.must_stage = false;
    backlog_.PutBack(std::move(batch));
  }
}

absl::Status Pump::Run() {
  while (!backlog_.stop().is_set()) {
    if (!yield_) RETURN_IF_ERROR(Fill());
    if (!copying_.empty() && (unanswered_ == 0 || unanswered_ + 1 < loads_.size())) {
      RETURN_IF_ERROR(Advance());
    } else if (unanswered_ > 0) {
      ASSIGN_OR_RETURN(const v1::Reply reply, link_->Receive());
      --unanswered_;
      while (!copying_.empty()) RETURN_IF_ERROR(Advance());
      RETURN_IF_ERROR(Handle(reply));
    } else if (yield_ || !backlog_.AwaitWork(backlog_.relays() ? kLinger / 5 : kLinger)) {
      break;
    }
  }
  return absl::OkStatus();
}

absl::Status Pump::Fill() {
  for (uint32_t slot = 0; slot < loads_.size(); ++slot) {
    std::optional<Batch> batch = loads_[slot] == nullptr ? backlog_.Take() : std::nullopt;
    if (!batch) continue;
    batch->request.set_slot(slot);
    // A NIC that cannot reach the memory breaks the link every time. So does one that has failed,
    // which says nothing about the others.
    if (batch->broke_on.size() > 1 && std::ranges::count(batch->broke_on, &route_) > 0) {
      batch->must_stage = true;
    }
    const bool put = batch->request.kind() == v1::Request::PUT;
    const bool distrusted = backlog_.Distrusts(batch->memory);
    loads_[slot] = std::make_unique<Load>(*std::move(batch), distrusted, *route_.transport,
                                          link_->shared_slots(), memories_);
    if (put) RETURN_IF_ERROR(loads_[slot]->StartPut());
    RETURN_IF_ERROR(put ? Started(slot) : Ask(loads_[slot]->batch().request, {}));
  }
  return absl::OkStatus();
}

absl::Status Pump::Ask(const v1::Request& request, std::span<const Part> parts) {
  ++unanswered_;
  return link_->Send(request, parts);
}

absl::Status Pump::Started(uint32_t slot) {
  if (loads_[slot]->uses_gpu()) {
    copying_.push_back(slot);
    return absl::OkStatus();
  }
  copying_.push_front(slot);
  return Advance();
}

absl::Status Pump::Advance() {
  const uint32_t slot = copying_.front();
  copying_.pop_front();
  Load& load = *loads_[slot];
  if (load.batch().request.kind() == v1::Request::PUT) {
    RETURN_IF_ERROR(load.AwaitPut());
    return Ask(load.batch().request, load.parts());
  }
  ASSIGN_OR_RETURN(const std::optional<size_t> wrong, load.AwaitLanding());
  return Settle(slot, wrong);
}

absl::Status Pump::Handle(const v1::Reply& reply) {
  const absl::Status failure = ToStatus(reply.failure());
  const uint32_t slot = reply.slot();
  Load* load = slot < loads_.size() ? loads_[slot].get() : nullptr;
  // The link works, and the server's shortage may pass. In a cluster, other nodes stand in.
  if (absl::IsUnavailable(failure) && load != nullptr && !backlog_.relays()) {
    yield_ = yield_ || reply.yield();
    backlog_.Defer(std::move(std::exchange(loads_[slot], nullptr)->batch()), failure);
    Poll({}, {kTickInterval, &backlog_.stop()}).IgnoreError();
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(failure);
  if (load == nullptr || std::ranges::any_of(reply.bad_pieces(), [&](uint32_t piece) {
        return piece >= load->batch().spans.size();
      })) {
    return absl::InternalError("the server answered what was not asked");
  }
  yield_ = yield_ || reply.yield();
  Batch& batch = load->batch();
  const bool placed = !reply.places().empty();
  if (placed) RETURN_IF_ERROR(load->UseFiles(reply, link_->TakeDescriptors()));
  std::optional<size_t> bad;
  if (!reply.bad_pieces().empty()) bad = reply.bad_pieces(0);

  if (batch.request.kind() == v1::Request::PUT) {
    if (reply.has_spot()) *batch.reply.mutable_spot() = reply.spot();
    v1::Request written;
    written.set_kind(v1::Request::WRITTEN);
    written.set_slot(slot);
    return placed ? Ask(written, {}) : Settle(slot, bad);
  }
  if (bad && backlog_.relays()) {
    *batch.reply.mutable_bad_pieces() = reply.bad_pieces();
    batch.reply.set_cause(reply.cause());
    return Settle(slot, std::nullopt);
  }
  if (batch.request.kind() == v1::Request::CHECK) {
    for (const uint32_t piece : reply.bad_pieces()) {
      backlog_.Damaged(NameOf(*batch.shards[piece]), reply.cause());
    }
    return Settle(slot, std::nullopt);
  }
  if (bad)
    return Error(Code::kDataLoss, NameOf(*batch.shards[*bad]), " is damaged: ", reply.cause());
  RETURN_IF_ERROR(load->StartGet(reply));
  RETURN_IF_ERROR(link_->Fetch(slot, load->parts()));
  RETURN_IF_ERROR(load->StartLanding());
  return Started(slot);
}

absl::Status Pump::Settle(uint32_t slot, std::optional<size_t> wrong) {
  const std::unique_ptr<Load> settled = std::move(loads_[slot]);
  Batch& batch = settled->batch();
  if (!wrong) {
    ++route_.batches_done;
    route_.links_broken = 0;
    backlog_.Done(std::move(batch), settled->staged_bytes(), settled->why_staged());
  } else if (!settled->any_in_place()) {
    return Mismatch(batch, *wrong);
  } else {
    // Either the memory changed, or the direct path does not work. Staging tells which.
    batch.must_stage = true;
    backlog_.PutBack(std::move(batch));
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
