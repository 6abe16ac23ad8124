#include "server/cluster/repair/stripe_fetch.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/parallel.h"
#include "server/cluster/metadata/returns.h"

namespace ckptd::server {
namespace {

// With `all`, also the packs that seem to be here.
absl::Status ListWanted(NodeContext& context, const Manifest& manifest, const std::string& stripe,
                        bool all, std::map<Id, PackContents>& wanted) {
  std::map<uint32_t, PackContents*> by_index;
  for (int index = 0; index < manifest.root().packs_size(); ++index) {
    const v1::PackRef& ref = manifest.root().packs(index);
    if (StripeOf(ref.id()) != stripe) continue;
    const PackHold here = HoldFor(ref, context.packs);
    ASSIGN_OR_RETURN(const bool there, context.packs.IsThere(here->id, ref.length()));
    if (all || !there || here->suspect) by_index[index] = &wanted[here->id];
  }
  return AddContents(manifest, by_index);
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

// Where both fail, the archive's failure says more, since no node had a good copy.
absl::Status FromArchiveOrNodes(bool from_archive, const std::function<absl::Status()>& archive,
                                const std::function<absl::Status()>& nodes) {
  if (!from_archive) return nodes();
  absl::Status status = archive();
  return status.ok() || absl::IsCancelled(status) || !nodes().ok() ? status : absl::OkStatus();
}

absl::Status FetchManifestStripe(NodeContext& context, ClusterManifests& manifests,
                                 const v1::Summary& summary, const std::vector<Copy>& copies,
                                 bool from_archive, const Fetched& fetched) {
  const auto archive = [&] {
    return context.local_stripes.KeepManifest(summary, [&](const std::shared_ptr<File>& file) {
      return context.archive->FetchManifest(summary, file, [&] { return fetched(0); }).status();
    });
  };
  return FromArchiveOrNodes(from_archive, archive, [&] {
    absl::Status status = absl::UnavailableError("no other node has a copy");
    for (const Copy& copy : copies) {
      if (copy.node() != context.id())
        status = manifests.Fetch(summary, copy.node(), true, fetched);
      if (status.ok() || absl::IsCancelled(status)) break;
    }
    return status;
  });
}

absl::Status FetchOnePack(NodeContext& context, const PackContents& pack,
                          const std::vector<Copy>& copies, bool from_archive,
                          const Fetched& fetched) {
  const auto archive = [&] {
    return context.archive->FetchPack(pack, context.packs, fetched).status();
  };
  return FromArchiveOrNodes(from_archive, archive, [&] {
    const std::vector<std::string> nodes = SourcesFor(pack.id, copies, context.id());
    const auto fill = [&](File& file) { return FetchPack(context, nodes, pack, fetched, file); };
    return context.packs.WithDiskRoom(
        [&] { return context.packs.Install(pack.id, pack.length, pack.bytes, fill).status(); });
  });
}

}  // namespace

absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, bool from_archive, RepairTransfers& transfers,
                         const Fetched& fetched) {
  const std::vector<Copy> copies = run.CopiesOf(stripe);
  const std::vector<const cluster::CheckpointRecord*> users = run.UsersOfStripes()[stripe];
  const bool unchecked = run.CopyOn(stripe, context.id())->checked_for() < LatestReturn(users);
  std::deque<Manifest> opened;
  std::map<Id, PackContents> wanted;
  for (const cluster::CheckpointRecord* user : users) {
    if (StripeOf(user->summary().id()) == stripe)
      return FetchManifestStripe(context, manifests, user->summary(), copies, from_archive,
                                 fetched);
    ASSIGN_OR_RETURN(opened.emplace_back(), manifests.Open(user->summary()));
    RETURN_IF_ERROR(ListWanted(context, opened.back(), stripe, unchecked, wanted));
  }
  std::vector<const PackContents*> packs;
  packs.reserve(wanted.size());
  for (const auto& [id, pack] : wanted) packs.push_back(&pack);
  return SeveralAtOnce(packs.size(), kRepairTransfers, [&](size_t index) {
    transfers.acquire();
    const absl::Cleanup release = [&] { transfers.release(); };
    const PackContents& pack = *packs[index];
    PackHold hold = context.packs.Hold(pack.id);
    ASSIGN_OR_RETURN(const bool here,
                     unchecked ? HasContents(context.packs, pack, fetched) : false);
    if (!here) RETURN_IF_ERROR(FetchOnePack(context, pack, copies, from_archive, fetched));
    context.local_stripes.Keep(std::move(hold));
    return absl::OkStatus();
  });
}

}  // namespace ckptd::server
