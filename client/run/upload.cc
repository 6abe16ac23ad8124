#include "client/run/upload.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/plan/put_planner.h"
#include "client/transfer/transfer.h"
#include "common/backoff.h"
#include "common/digest.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<std::unique_ptr<Upload>> Upload::Prepare(Context& context, const State& state,
                                                        bool for_others) {
  State views = ForRank(state, context.options.rank);
  RETURN_IF_ERROR(CheckState(views, context.options.world_size == 1));
  std::unique_ptr<Upload> upload(new Upload(context));
  MemoryLocator locator(context.memories);
  for (View& view : views) {
    if (view.of_rank && !for_others) {
      return Error(Code::kInvalidArgument, Quote(view.shard->name()), ": of_rank is for restores");
    }
    CaptureSource source{.region = view.RegionOf(BoxOf(*view.shard)), .must_copy = view.copy};
    const uint64_t blocks = BlockCount(source.region.pattern.bytes());
    ASSIGN_OR_RETURN(source.memory, locator.Locate(view, source.region));
    std::vector<Item>& items = upload->groups_[source.memory].items;
    if (items.empty() && upload->groups_.size() == 1) items.reserve(views.size());
    const uint64_t first = items.empty() ? 0 : items.back().end_block;
    items.push_back({std::move(view), std::move(source), first, first + blocks});
  }
  return upload;
}

absl::Status Upload::StartHashing(void* stream) {
  for (auto& [memory, group] : groups_) {
    std::vector<Span> spans;
    for (const Item& item : group.items) {
      if (item.bytes() > 0) spans.push_back(Span::Whole(item.source.region));
    }
    ASSIGN_OR_RETURN(group.hashing, memory->StartHashing(std::move(spans), stream));
  }
  return absl::OkStatus();
}

absl::Status Upload::StartCopying(const CaptureOptions& options, bool direct, void* stream) {
  std::vector<CaptureSource*> sources;
  for (auto& [memory, group] : groups_) {
    for (Item& item : group.items) {
      if (item.bytes() > 0) sources.push_back(&item.source);
    }
  }
  const auto place_on = [&](Memory& gpu) {
    return direct && context_.peermem_need.Holds(gpu, context_.options.rdma.devices)
               ? CopyPlace::kGpuForPeermem
               : CopyPlace::kGpu;
  };
  return capture_.Start(sources, options, direct, place_on, context_.memories.host(), stream);
}

void Upload::AwaitHostDigests() {
  const auto host = groups_.find(&context_.memories.host());
  if (host == groups_.end()) return;
  const Group& group = host->second;
  group.hashing->Await(group.items.back().end_block, absl::InfiniteDuration()).IgnoreError();
}

MemoryRanges Upload::InPlace() const {
  MemoryRanges memory_ranges;
  for (const auto& [memory, group] : groups_) {
    for (const Item& item : group.items) {
      if (!item.copied()) memory_ranges.Add(memory, item.source.region);
    }
  }
  return memory_ranges;
}

bool Upload::reads_in_place() const {
  return std::ranges::any_of(groups_, [](const auto& at) {
    return std::ranges::any_of(at.second.items,
                               [](const Item& item) { return item.bytes() > 0 && !item.copied(); });
  });
}

absl::Status Upload::AwaitCopies(const CancelCheck& cancel_check) {
  AwaitHostDigests();  // A GPU makes its digests before its copies.
  while (true) {
    ASSIGN_OR_RETURN(const bool made, capture_.Await(kCheckInterval));
    if (made) return absl::OkStatus();
    RETURN_IF_ERROR(cancel_check());
  }
}

std::vector<std::shared_ptr<const void>> Upload::TakeKeepAlives() {
  std::vector<std::shared_ptr<const void>> taken;
  for (auto& [memory, group] : groups_) {
    for (Item& item : group.items) {
      if (item.view.keep_alive != nullptr) taken.push_back(std::move(item.view.keep_alive));
    }
  }
  return taken;
}

absl::Status Upload::Send(Session& session, const Progress& progress,
                          const std::function<void()>& captured, Report& report) {
  for (const auto& [memory, group] : groups_) {
    for (const Item& item : group.items) {
      report.bytes += item.bytes();
      if (item.source.target == CopyTarget::kGpu) report.bytes_copied_on_gpu += item.bytes();
      if (item.source.target == CopyTarget::kHost) report.bytes_copied_to_host += item.bytes();
    }
  }
  std::unique_ptr<Transfer> transfer;
  PutPlanner planner([&](Batch batch) { return transfer->Push(std::move(batch)); });
  const CancelCheck cancel_check = [&] {
    if (transfer != nullptr) return transfer->Check();
    return progress(0, report.bytes) ? session.Check() : absl::CancelledError("cancelled");
  };
  bool in_place = reads_in_place();
  // Each part has a transfer of its own, so that no registration outlives the caller's memory.
  const auto turn_to_copies = [&] {
    in_place = false;
    transfer.reset();
    RETURN_IF_ERROR(AwaitCopies(cancel_check));
    session.Progressed();
    captured();
    return absl::OkStatus();
  };
  const auto open = [&] {
    ASSIGN_OR_RETURN(transfer, Transfer::Create(context_, session,
                                                in_place ? InPlace() : capture_.memory_ranges(),
                                                report.bytes, progress));
    return absl::OkStatus();
  };
  const auto finish = [&] {
    RETURN_IF_ERROR(planner.Flush());
    return transfer->Finish(report);
  };
  std::vector<std::pair<const Item*, uint64_t>> later;
  uint64_t needed = 0;
  const Put put = [&](const Item& item, uint64_t number) {
    const CaptureSource& source = item.source;
    needed += item.bytes();
    if (!item.copied()) {
      return planner.Add(*item.view.shard, number, source.memory, source.region, item.digests);
    }
    if (in_place) {
      later.emplace_back(&item, number);
      return absl::OkStatus();
    }
    if (source.target == CopyTarget::kHost) report.bytes_staged += item.bytes();
    return planner.Add(*item.view.shard, number, source.copy_memory, source.copy, item.digests);
  };

  RETURN_IF_ERROR(open());
  RETURN_IF_ERROR(Declare(session, cancel_check, put, report));
  const uint64_t skipped = report.bytes - needed;
  transfer->Skip(skipped);
  RETURN_IF_ERROR(finish());
  if (in_place) RETURN_IF_ERROR(turn_to_copies());
  if (!later.empty()) {
    RETURN_IF_ERROR(open());
    transfer->Skip(skipped + report.bytes_sent);
    for (const auto& [item, number] : later) RETURN_IF_ERROR(put(*item, number));
    RETURN_IF_ERROR(finish());
  }
  // The server checks each shard's ranges and digest before it commits.
  if (skipped + report.bytes_sent == report.bytes) return absl::OkStatus();
  return Error(Code::kInternal, "the server asked for ", report.bytes - skipped,
               " bytes, and acknowledged ", report.bytes_sent);
}

absl::Status Upload::Declare(Session& session, const CancelCheck& cancel_check, const Put& put,
                             Report& report) {
  google::protobuf::Arena arena;
  auto& request = *google::protobuf::Arena::CreateMessage<v1::DeclareRequest>(&arena);
  request.set_session(session.id());
  declared_.clear();
  // The server holds a page of every rank at once.
  const size_t page_bytes = std::clamp<size_t>(64 * kPageBytes / context_.options.world_size,
                                               kPageBytes / 64, kPageBytes);
  for (auto& [memory, group] : groups_) {
    std::span<const Digest> ready;
    for (auto item = group.items.begin(); item != group.items.end();) {
      RETURN_IF_ERROR(cancel_check());
      const size_t before = ready.size();
      ASSIGN_OR_RETURN(ready, group.hashing->Await(item->end_block, kCheckInterval));
      if (ready.size() > before) session.Progressed();
      for (size_t page = 0;
           item != group.items.end() && item->end_block <= ready.size() && page < page_bytes;
           ++item) {
        item->digests = ready.subspan(item->first_block, item->end_block - item->first_block);
        declared_.push_back(&*item);
        if (item->view.may_differ) request.add_may_differ(request.shards_size());
        v1::Shard& shard = *request.add_shards() = *item->view.shard;
        shard.set_digest(ShardDigest(item->digests));
        page += shard.ByteSizeLong();
      }
      if (request.shards().empty()) continue;
      RETURN_IF_ERROR(Call(session, request, cancel_check, put, report).status());
      request.clear_shards();
      request.clear_may_differ();
    }
  }
  request.set_last(true);
  for (Backoff backoff({absl::Milliseconds(1), kCheckInterval});;) {
    ASSIGN_OR_RETURN(const bool wait, Call(session, request, cancel_check, put, report));
    if (!wait) return absl::OkStatus();
    RETURN_IF_ERROR(backoff.Pause(cancel_check));
  }
}

absl::StatusOr<bool> Upload::Call(Session& session, const v1::DeclareRequest& request,
                                  const CancelCheck& cancel_check, const Put& put, Report& report) {
  v1::DeclareReply reply;
  RETURN_IF_ERROR(session.Call(request, reply, cancel_check));
  const auto stray = [] { return absl::InternalError("the server names an undeclared shard"); };
  for (const uint32_t index : reply.differing()) {
    if (index >= declared_.size()) return stray();
    report.differing.push_back(declared_[index]->view.shard->name());
  }
  for (const v1::DeclareReply::Need& need : reply.needed()) {
    if (need.index() >= declared_.size()) return stray();
    RETURN_IF_ERROR(put(*declared_[need.index()], need.shard()));
  }
  return reply.wait();
}

}  // namespace ckptd::client
