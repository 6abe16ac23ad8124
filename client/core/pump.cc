#include "client/core/pump.h"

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
#include "common/link_messages.h"
#include "common/shard.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// How long an idle link keeps its lane, in case the planner has more.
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
    if (std::ranges::any_of(loads_, [](const auto& load) { return load != nullptr; })) {
      ASSIGN_OR_RETURN(const v1::Reply reply, link_->Receive());
      RETURN_IF_ERROR(Settle(reply));
    } else if (yield_ || !backlog_.AwaitWork(kLinger)) {
      break;
    }
  }
  return absl::OkStatus();
}

absl::Status Pump::Fill() {
  // All copies start before the first send, so that the GPU works while the link does.
  std::vector<Load*> fresh;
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
    fresh.push_back(loads_[slot].get());
  }
  for (Load* load : fresh) {
    RETURN_IF_ERROR(load->AwaitPut());
    RETURN_IF_ERROR(link_->Send(load->batch().request, load->parts()));
  }
  return absl::OkStatus();
}

absl::Status Pump::Settle(const v1::Reply& reply) {
  RETURN_IF_ERROR(ToStatus(reply.failure()));
  Load* load = reply.slot() < loads_.size() ? loads_[reply.slot()].get() : nullptr;
  if (load == nullptr || std::ranges::any_of(reply.bad_pieces(), [&](uint32_t piece) {
        return piece >= load->batch().spans.size();
      })) {
    return absl::InternalError("the server answered what was not asked");
  }
  yield_ = yield_ || reply.yield();
  if (!reply.places().empty()) {
    RETURN_IF_ERROR(load->UseFiles(reply, link_->TakeDescriptors()));
    if (load->batch().request.kind() == v1::Request::PUT) {
      v1::Request written;
      written.set_kind(v1::Request::WRITTEN);
      written.set_slot(reply.slot());
      return link_->Send(written, {});
    }
  }
  ASSIGN_OR_RETURN(const std::optional<size_t> wrong, Land(*load, reply));

  const std::unique_ptr<Load> settled = std::move(loads_[reply.slot()]);
  Batch& batch = settled->batch();
  if (!wrong) {
    ++route_.batches_done;
    backlog_.Done(batch, settled->staged_bytes(), settled->why_staged());
  } else if (!settled->any_in_place()) {
    return Mismatch(batch, *wrong);
  } else {
    // Either the memory changed, or the direct path does not work. Staging tells which.
    batch.must_stage = true;
    backlog_.PutBack(std::move(batch));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<size_t>> Pump::Land(Load& load, const v1::Reply& reply) {
  const Batch& batch = load.batch();
  if (batch.request.kind() == v1::Request::PUT) {
    if (reply.bad_pieces().empty()) return std::nullopt;
    return reply.bad_pieces(0);
  }
  if (batch.request.kind() == v1::Request::CHECK) {
    for (const uint32_t piece : reply.bad_pieces()) {
      backlog_.Damaged(NameOf(*batch.shards[piece]), reply.cause());
    }
    return std::nullopt;
  }
  if (!reply.bad_pieces().empty()) {
    return Error(Code::kDataLoss, NameOf(*batch.shards[reply.bad_pieces(0)]),
                 " is damaged: ", reply.cause());
  }
  RETURN_IF_ERROR(load.StartGet(reply));
  RETURN_IF_ERROR(link_->Fetch(reply.slot(), load.parts()));
  return load.FinishGet(reply);
}

}  // namespace ckptd::client
