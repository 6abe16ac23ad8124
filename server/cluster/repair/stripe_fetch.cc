#include "server/cluster/repair/stripe_fetch.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/layout/extents.h"

namespace ckptd::server {
namespace {

absl::Status ListWanted(NodeContext& context, const Manifest& manifest, const std::string& stripe,
                        std::map<Id, WantedPack>& wanted) {
  std::map<uint32_t, WantedPack*> by_index;
  for (int index = 0; index < manifest.root().packs_size(); ++index) {
    const v1::PackRef& ref = manifest.root().packs(index);
    if (StripeOf(ref.id()) != stripe) continue;
    const PackHold here = HoldFor(ref, context.packs);
    ASSIGN_OR_RETURN(const bool there, context.packs.IsThere(here->id, ref.length()));
    if (there && !here->suspect) continue;
    WantedPack& pack = *(by_index[index] = &wanted[here->id]);
    pack.id = here->id;
    pack.length = ref.length();
  }
  for (int index = 0; index < manifest.root().parts_size() && !by_index.empty(); ++index) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Part> part, manifest.ReadPart(index));
    for (const v1::Shard& shard : part->shards()) {
      for (const PackRead& read : ReadsOf(shard, kWholeShard, kMostBlockRunBytes)) {
        if (!by_index.contains(read.pack)) continue;
        WantedPack& pack = *by_index[read.pack];
        if (pack.block_runs.emplace(read.stored.begin, BlockRun{read, &manifest}).second) {
          pack.bytes += read.stored.length();
        }
      }
    }
  }
  return absl::OkStatus();
}

// The good copies of other nodes come first, and take turns at that from pack to pack.
std::vector<std::string> SourcesFor(const Id& pack, std::vector<Copy> copies,
                                    const std::string& self) {
  std::ranges::sort(copies, {}, [&](const Copy& copy) {
    return std::tuple(copy.node() == self, copy.state(), Affinity(copy.node(), pack.Bytes()));
  });
  std::vector<std::string> nodes;
  nodes.reserve(copies.size());
  for (const Copy& copy : copies) nodes.push_back(copy.node());
  return nodes;
}

}  // namespace

absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, RepairTransfers& transfers,
                         const Fetched& fetched) {
  const std::vector<Copy> copies = run.CopiesOf(stripe);
  std::deque<Manifest> opened;
  std::map<Id, WantedPack> wanted;
  RunState::Users users = run.UsersOfStripes();
  for (const cluster::CheckpointRecord* user : users[stripe]) {
    if (StripeOf(user->summary().id()) == stripe) {
      absl::Status status = absl::UnavailableError("no other node has a copy");
      for (const Copy& copy : copies) {
        if (copy.node() != context.id())
          status = manifests.Fetch(user->summary(), copy.node(), true, fetched);
        if (status.ok() || absl::IsCancelled(status)) break;
      }
      return status;
    }
    ASSIGN_OR_RETURN(opened.emplace_back(), manifests.Open(user->summary()));
    RETURN_IF_ERROR(ListWanted(context, opened.back(), stripe, wanted));
  }
  std::vector<const WantedPack*> packs;
  packs.reserve(wanted.size());
  for (const auto& [id, pack] : wanted) packs.push_back(&pack);
  std::vector<absl::Status> outcomes(packs.size());
  std::atomic<bool> failed = false;
  SeveralAtOnce(packs.size(), [&](size_t index) {
    transfers.acquire();
    const absl::Cleanup release = [&] { transfers.release(); };
    if (failed) return;
    const WantedPack& pack = *packs[index];
    const std::vector<std::string> nodes = SourcesFor(pack.id, copies, context.id());
    absl::StatusOr<PackHold> hold = context.packs.Install(
        pack.id, pack.length, pack.bytes,
        [&](File& file) { return FetchPack(context, nodes, pack, fetched, file); });
    outcomes[index] = hold.status();
    if (hold.ok()) return context.local_stripes.Keep(*std::move(hold));
    failed = true;
  });
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

void SeveralAtOnce(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads;
  while (threads.size() < std::min<size_t>(count, kRepairTransfers)) {
    threads.emplace_back([&] {
      for (size_t index = next++; index < count; index = next++) work(index);
    });
  }
}

}  // namespace ckptd::server
