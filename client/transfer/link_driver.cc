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
#include "common/net/link_messages.h"
#include "common/rdma/queue_pair.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// How long an idle link keeps its lane, in case the planner has more. In a cluster it is less,
// since the more may well be for another node. A link that is slow to make stays until others wait.
constexpr absl::Duration kLinger = absl::Milliseconds(100);

absl::Status Mismatch(const Batch& batch, size_t piece) {
  const v1::Shard& shard = *batch.shards[piece];
  return batch.request.kind() == v1::Request::PUT ? ChangedBeforeCapture(shard)
                                                  : WrongWhereItLanded(shard);
}

}  // namespace

LinkDriver::LinkDriver(std::unique_ptr<Link> link, Route& route, BatchQueue& batches,
                       MemoryMap& memories)
    : link_(std::move(link)),
      route_(route),
      batches_(batches),
      memories_(memories),
      slot_ios_(link_->slots()) {}

LinkDriver::~LinkDriver() {
  link_.reset();
  for (std::unique_ptr<SlotIo>& io : slot_ios_) {
    if (io == nullptr) continue;
    Batch batch = std::move(io->batch());
    io.reset();
    if (local_fault_) batch.broke_on.push_back(&route_);
    batch.must_stage = false;
    batches_.PutBack(std::move(batch));
  }
}

absl::Status LinkDriver::Run() {
  absl::Status status = Drive();
  local_fault_ = IsLocalFault(status);
  return status;
}

absl::Status LinkDriver::Drive() {
  while (!batches_.stop().is_set()) {
    if (!yield_) RETURN_IF_ERROR(Fill());
    if (!copying_.empty() && (unanswered_ == 0 || unanswered_ + 1 < slot_ios_.size())) {
      RETURN_IF_ERROR(Advance());
    } else if (unanswered_ > 0) {
      ASSIGN_OR_RETURN(const v1::Reply reply, link_->Receive());
      --unanswered_;
      while (!copying_.empty()) RETURN_IF_ERROR(Advance());
      RETURN_IF_ERROR(Handle(reply));
    } else if (yield_ || (!batches_.AwaitWork(batches_.sole() ? kLinger : kLinger / 5) &&
                          !link_->MayLinger())) {
      break;
    }
  }
  return absl::OkStatus();
}

absl::Status LinkDriver::Fill() {
  for (uint32_t slot = 0; slot < slot_ios_.size(); ++slot) {
    std::optional<Batch> batch = slot_ios_[slot] == nullptr ? batches_.Take() : std::nullopt;
    if (!batch) continue;
    batch->request.set_slot(slot);
    // A NIC that cannot reach the memory breaks the link every time. So does one that has failed,
    // which says nothing about the others.
    if (batch->broke_on.size() > 1 && std::ranges::count(batch->broke_on, &route_) > 0) {
      batch->must_stage = true;
    }
    const bool put = batch->request.kind() == v1::Request::PUT;
    const bool distrusted = batches_.Distrusts(batch->memory);
    slot_ios_[slot] = std::make_unique<SlotIo>(*std::move(batch), distrusted, *route_.transport,
                                               link_->shared_slots(), memories_);
    if (put) RETURN_IF_ERROR(slot_ios_[slot]->StartPut());
    RETURN_IF_ERROR(put ? Started(slot) : Ask(slot_ios_[slot]->batch().request, {}));
  }
  return absl::OkStatus();
}

absl::Status LinkDriver::Ask(const v1::Request& request, std::span<const SlotSegment> segments) {
  ++unanswered_;
  return link_->Send(request, segments);
}

absl::Status LinkDriver::Started(uint32_t slot) {
  if (slot_ios_[slot]->uses_gpu()) {
    copying_.push_back(slot);
    return absl::OkStatus();
  }
  copying_.push_front(slot);
  return Advance();
}

absl::Status LinkDriver::Advance() {
  const uint32_t slot = copying_.front();
  copying_.pop_front();
  SlotIo& io = *slot_ios_[slot];
  if (io.batch().request.kind() == v1::Request::PUT) {
    RETURN_IF_ERROR(io.AwaitPut());
    return Ask(io.batch().request, io.segments());
  }
  ASSIGN_OR_RETURN(const std::optional<size_t> wrong, io.AwaitLanding());
  return Complete(slot, wrong);
}

absl::Status LinkDriver::Handle(const v1::Reply& reply) {
  const absl::Status failure = ToStatus(reply.failure());
  const uint32_t slot = reply.slot();
  SlotIo* io = slot < slot_ios_.size() ? slot_ios_[slot].get() : nullptr;
  // The link works, and the server's shortage may pass. In a cluster, other nodes stand in.
  if (absl::IsUnavailable(failure) && io != nullptr && batches_.sole()) {
    yield_ = yield_ || reply.yield();
    batches_.Defer(std::move(std::exchange(slot_ios_[slot], nullptr)->batch()), failure);
    Poll({}, {kCheckInterval, &batches_.stop()}).IgnoreError();
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(failure);
  if (io == nullptr || std::ranges::any_of(reply.bad_pieces(), [&](uint32_t piece) {
        return piece >= io->batch().spans.size();
      })) {
    return absl::InternalError("the server answered what was not asked");
  }
  yield_ = yield_ || reply.yield();
  Batch& batch = io->batch();
  const bool placed = !reply.places().empty();
  if (placed) RETURN_IF_ERROR(io->UseFiles(reply, link_->TakeDescriptors()));
  std::optional<size_t> bad;
  if (!reply.bad_pieces().empty()) bad = reply.bad_pieces(0);

  if (batch.request.kind() == v1::Request::PUT) {
    if (reply.has_spot()) *batch.reply.mutable_spot() = reply.spot();
    v1::Request written;
    written.set_kind(v1::Request::WRITTEN);
    written.set_slot(slot);
    return placed ? Ask(written, {}) : Complete(slot, bad);
  }
  if (bad || batch.request.kind() == v1::Request::CHECK) {
    *batch.reply.mutable_bad_pieces() = reply.bad_pieces();
    batch.reply.set_cause(reply.cause());
    return Complete(slot, std::nullopt);
  }
  RETURN_IF_ERROR(io->StartGet(reply));
  RETURN_IF_ERROR(link_->Fetch(slot, io->segments()));
  RETURN_IF_ERROR(io->StartLanding());
  return Started(slot);
}

absl::Status LinkDriver::Complete(uint32_t slot, std::optional<size_t> wrong) {
  const std::unique_ptr<SlotIo> completed = std::move(slot_ios_[slot]);
  Batch& batch = completed->batch();
  if (!wrong) {
    ++route_.batches_done;
    route_.links_broken = 0;
    batches_.Done({std::move(batch), completed->staged_bytes(), completed->why_staged()});
  } else if (batch.request.unchecked()) {
    // The server tells whether the fault is in its copy.
    batch.request.set_unchecked(false);
    batches_.PutBack(std::move(batch));
  } else if (!completed->any_in_place()) {
    return Mismatch(batch, *wrong);
  } else {
    // Either the memory changed, or the direct path does not work. Staging tells which.
    batch.must_stage = true;
    batches_.PutBack(std::move(batch));
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
