#include "server/cluster/repair/stripe_fetch.h"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/layout/extents.h"
#include "common/limits.h"
#include "server/cluster/node/remote_file.h"

namespace ckptd::server {
namespace {

// Up to a slot's worth of whole blocks.
struct BlockRun {
  PackRead read;
  const Manifest* manifest;
};

struct WantedPack {
  uint64_t length = 0;
  uint64_t bytes = 0;
  std::map<uint64_t, BlockRun> block_runs;  // By offset in the pack.
};

absl::Status ListWanted(NodeContext& context, const Manifest& manifest, const std::string& stripe,
                        std::map<Id, WantedPack>& wanted) {
  std::map<uint32_t, WantedPack*> by_index;
  for (int index = 0; index < manifest.root().packs_size(); ++index) {
    const v1::PackRef& ref = manifest.root().packs(index);
    if (StripeOf(ref.id()) != stripe) continue;
    const PackHold here = HoldFor(ref, context.packs);
    ASSIGN_OR_RETURN(const bool there, context.packs.IsThere(here->id, ref.length()));
    if (there && !here->suspect) continue;
    (by_index[index] = &wanted[here->id])->length = ref.length();
  }
  for (int index = 0; index < manifest.root().parts_size() && !by_index.empty(); ++index) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Part> part, manifest.ReadPart(index));
    for (const v1::Shard& shard : part->shards()) {
      for (const PackRead& read : ReadsOf(shard, kWholeShard, kSlotBytes)) {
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

absl::Status CheckStored(const BlockRun& blocks, std::span<const std::byte> stored) {
  std::vector<Digest> digests;
  HashStoredBlocks(stored, blocks.read.block_sizes, blocks.read.bytes.length(), digests);
  return blocks.manifest->CheckDigests(blocks.read.first_block, digests);
}

// Moves the source that has served to the front.
absl::Status ReadBlockRun(std::vector<std::shared_ptr<File>>& sources, const BlockRun& blocks,
                          std::span<std::byte> bytes) {
  absl::Status status = absl::UnavailableError("no node has a copy");
  for (auto source = sources.begin(); source != sources.end(); ++source) {
    absl::Status read = (*source)->Read(blocks.read.stored.begin, bytes);
    if (read.ok()) read = CheckStored(blocks, bytes);
    if (read.ok()) {
      std::rotate(sources.begin(), source, source + 1);
      return read;
    }
    if (source == sources.begin() || absl::IsDataLoss(read)) status = read;
  }
  return status;
}

absl::Status FillPack(NodeContext& context, std::vector<std::shared_ptr<File>> sources,
                      const WantedPack& pack, const Fetched& fetched, File& file) {
  std::vector<std::byte> buffer(kSlotBytes);
  for (const auto& [offset, blocks] : pack.block_runs) {
    const PackRead& whole = blocks.read;
    const std::span<std::byte> bytes = std::span(buffer).first(whole.stored.length());
    const absl::Status read = ReadBlockRun(sources, blocks, bytes);
    if (!absl::IsDataLoss(read)) RETURN_IF_ERROR(read);
    // Each copy may be wrong in another block.
    for (uint64_t at = whole.bytes.begin; !read.ok() && at < whole.bytes.end; at += kBlockBytes) {
      const PackRead one = whole.Covering({at, at + 1});
      RETURN_IF_ERROR(ReadBlockRun(sources, {one, blocks.manifest},
                                   bytes.subspan(one.stored.begin - offset, one.stored.length())));
    }
    RETURN_IF_ERROR(context.local_stripes.MarkDiskFailed(file.Write(offset, bytes)));
    RETURN_IF_ERROR(fetched(bytes.size()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FetchStripe(NodeContext& context, ClusterManifests& manifests, const RunState& run,
                         const std::string& stripe, const Fetched& fetched) {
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
  for (const auto& [id, pack] : wanted) {
    std::vector<std::shared_ptr<File>> sources;
    sources.reserve(copies.size());
    for (const Copy& copy : copies)
      sources.push_back(OpenRemotePack(context.peers, copy.node(), id));
    const auto fill =
        std::bind_front(FillPack, std::ref(context), sources, std::cref(pack), fetched);
    ASSIGN_OR_RETURN(PackHold hold, context.packs.Install(id, pack.length, pack.bytes, fill));
    context.local_stripes.Keep(std::move(hold));
  }
  return absl::OkStatus();
}

}  // namespace ckptd::server
