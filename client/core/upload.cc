#include "client/core/upload.h"

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/shard.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

// Ranks take turns to claim the shards that they share, so one declaration must not claim them all.
constexpr uint64_t kBytesPerDeclaration = 256 * kMiB;

}  // namespace

absl::StatusOr<std::unique_ptr<Upload>> Upload::Prepare(Context& context, const State& state) {
  State views = ForRank(state, context.options.rank);
  RETURN_IF_ERROR(CheckState(views, context.options.world_size == 1));
  std::unique_ptr<Upload> upload(new Upload(context));
  for (View& view : views) {
    if (view.of_rank) {
      return Error(Code::kInvalidArgument, Quote(view.shard.name()), ": of_rank is for restores");
    }
    Region region = view.RegionOf(BoxOf(view.shard));
    const uint64_t bytes = region.pattern.bytes();
    ASSIGN_OR_RETURN(Memory* const memory,
                     Locate(view, region, context.memories, upload->footprint_));
    std::vector<Item>& items = upload->groups_[memory].items;
    const uint64_t first = items.empty() ? 0 : items.back().end_block;
    items.push_back({std::move(view), std::move(region), first, first + BlockCount(bytes)});
    upload->bytes_ += bytes;
  }
  return upload;
}

absl::Status Upload::StartHashing(void* stream) {
  for (auto& [memory, group] : groups_) {
    std::vector<Span> spans;
    for (const Item& item : group.items) {
      if (item.end_block > item.first_block) spans.push_back(Span::Whole(item.region));
    }
    ASSIGN_OR_RETURN(group.hashing, memory->StartHashing(std::move(spans), stream));
  }
  return absl::OkStatus();
}

void Upload::AwaitHostDigests() {
  const auto host = groups_.find(&context_.memories.host());
  if (host == groups_.end()) return;
  const Group& group = host->second;
  group.hashing->Await(group.items.back().end_block, absl::InfiniteDuration()).IgnoreError();
}

absl::Status Upload::Send(Session& session, const Progress& progress, Report& report) {
  report.bytes = bytes_;
  ASSIGN_OR_RETURN(const std::unique_ptr<Transfer> transfer,
                   Transfer::Create(context_, session, std::move(footprint_), bytes_, progress));
  PutPlanner planner([&](Batch batch) { return transfer->Push(std::move(batch)); });
  for (const auto& [memory, group] : groups_) {
    RETURN_IF_ERROR(SendGroup(memory, group, session, *transfer, planner));
  }
  RETURN_IF_ERROR(planner.Flush());
  return transfer->Finish(report);
}

absl::Status Upload::SendGroup(Memory* memory, const Group& group, Session& session,
                               Transfer& transfer, PutPlanner& planner) {
  std::span<const Digest> ready;
  const auto digests_of = [&](const Item& item) {
    return ready.subspan(item.first_block, item.end_block - item.first_block);
  };
  for (std::span<const Item> left = group.items; !left.empty();) {
    RETURN_IF_ERROR(transfer.Tick());
    const size_t before = ready.size();
    ASSIGN_OR_RETURN(ready, group.hashing->Await(left[0].end_block, kTickInterval));
    if (ready.size() > before) session.Progressed();

    v1::DeclareRequest request;
    request.set_session(session.id());
    uint64_t bytes = 0;
    size_t page = 0;
    for (const Item& item : left) {
      if (item.end_block > ready.size() || bytes >= kBytesPerDeclaration || page >= kPageBytes)
        break;
      v1::Shard& shard = *request.add_shards() = item.view.shard;
      shard.set_digest(ShardDigest(digests_of(item)));
      bytes += item.region.pattern.bytes();
      page += shard.ByteSizeLong();
    }
    if (request.shards().empty()) continue;

    v1::DeclareReply reply;
    RETURN_IF_ERROR(context_.control.Call(request, reply, [&] { return transfer.Tick(); }));
    for (const v1::DeclareReply::Need& need : reply.needed()) {
      if (std::cmp_greater_equal(need.index(), request.shards_size())) {
        return absl::InternalError("the server needs a shard that was not declared");
      }
      const Item& item = left[need.index()];
      RETURN_IF_ERROR(
          planner.Add(item.view.shard, need.shard(), memory, item.region, digests_of(item)));
      bytes -= item.region.pattern.bytes();
    }
    transfer.Skip(bytes);
    left = left.subspan(request.shards_size());
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
