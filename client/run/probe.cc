#include "client/run/probe.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "client/control/session.h"
#include "client/plan/put_planner.h"
#include "client/transfer/transfer.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<Report> ProbeLink(Context& context, v1::Request::Kind kind,
                                 std::span<std::byte> bytes, const Progress& progress) {
  constexpr uint64_t kShardBytes = 16 * kSlotBytes;
  const absl::Time start = SteadyNow();
  const bool put = kind == v1::Request::PUT;
  ASSIGN_OR_RETURN(const Mapping mapping, context.memories.Find(bytes.data()));
  std::vector<Region> regions;
  for (uint64_t at = 0; at < bytes.size(); at += kShardBytes) {
    regions.push_back({&bytes[at], {.run = std::min(kShardBytes, bytes.size() - at)}});
  }
  std::vector<Span> hashed;
  if (put) std::ranges::transform(regions, std::back_inserter(hashed), Span::Whole);
  ASSIGN_OR_RETURN(const std::unique_ptr<Hashing> hashing,
                   mapping.memory->StartHashing(std::move(hashed), nullptr));

  v1::Lease lease;
  ServerStub& stub = context.servers.Pick();
  RETURN_IF_ERROR(stub.Call(v1::BeginProbeRequest(), lease));
  Session session(stub, lease);
  v1::Shard shard;
  shard.set_name("the probe");
  ASSIGN_OR_RETURN(const std::unique_ptr<Transfer> transfer,
                   Transfer::ToOneServer(context, session, {{{mapping.memory, {bytes}}}, !put},
                                         bytes.size(), progress));
  // A probe's gets are laid out as puts are.
  PutPlanner planner([&](Batch batch) {
    batch.request.set_kind(kind);
    if (!put) batch.request.clear_digests();
    return transfer->Push(std::move(batch));
  });
  const std::vector<Digest> none(BlockCount(kShardBytes));
  uint64_t end = 0;
  for (const Region& region : regions) {
    const uint64_t first = std::exchange(end, end + BlockCount(region.pattern.run));
    std::span<const Digest> digests;
    while (put && digests.size() < end) {
      RETURN_IF_ERROR(transfer->Check());
      ASSIGN_OR_RETURN(digests, hashing->Await(end, kCheckInterval));
    }
    RETURN_IF_ERROR(planner.Add(
        {&shard, 0, mapping.memory, Span::Whole(region), put ? digests.subspan(first) : none}));
  }
  RETURN_IF_ERROR(planner.Flush());
  Report report{.bytes = bytes.size()};
  RETURN_IF_ERROR(transfer->Finish(report));
  report.duration = SteadyNow() - start;
  return report;
}

}  // namespace ckptd::client
