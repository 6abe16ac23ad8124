#include "server/catalog/pack_contents.h"

#include <algorithm>
#include <iterator>
#include <memory>

#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/layout/chains.h"
#include "common/pages.h"

namespace ckptd::server {
namespace {

// Returns false, and adds nothing, if the pack has any of its blocks.
bool AddRun(PackContents& pack, const BlockRun& run) {
  const Range& stored = run.read.stored;
  const auto next = pack.block_runs.lower_bound(stored.end);
  if (next != pack.block_runs.begin() && std::prev(next)->second.read.stored.end > stored.begin)
    return false;
  pack.block_runs.emplace_hint(next, stored.begin, run);
  pack.bytes += stored.length();
  return true;
}

absl::Status AddLayer(const Manifest& manifest, const v1::Shard& layer,
                      const std::map<uint32_t, PackContents*>& packs) {
  for (const PackRead& read : ReadsOf(layer, kWholeShard, kMostBlockRunBytes)) {
    if (!packs.contains(read.pack)) continue;
    PackContents& pack = *packs.at(read.pack);
    if (read.stored.begin >= pack.length || read.stored.end > pack.length)
      return absl::DataLossError("the manifest has bytes beyond the end of a pack");
    if (AddRun(pack, {read, &manifest})) continue;
    // Shards may share only some of their blocks.
    for (uint64_t at = read.bytes.begin; at < read.bytes.end; at += kBlockBytes)
      AddRun(pack, {read.Covering({at, at + 1}), &manifest});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status BlockRun::Check(std::span<const std::byte> stored) const {
  std::vector<Digest> digests;
  HashStoredBlocks(stored, read.block_sizes, read.bytes.length(), digests);
  return manifest->CheckDigests(read.first_block, digests);
}

absl::Status AddContents(const Manifest& manifest, const std::map<uint32_t, PackContents*>& packs) {
  for (const auto& [index, pack] : packs) {
    const v1::PackRef& ref = manifest.root().packs(static_cast<int>(index));
    pack->id = Id::FromBytes(ref.id()).value_or(Id());
    pack->length = ref.length();
  }
  for (int index = 0; index < manifest.root().parts_size() && !packs.empty(); ++index) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Part> part, manifest.ReadPart(index));
    for (const v1::Shard& shard : part->shards()) {
      for (int layer = 0; layer < LayerCount(shard); ++layer)
        RETURN_IF_ERROR(AddLayer(manifest, LayerOf(shard, layer), packs));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<PackContents>> ContentsOf(const Manifest& manifest,
                                                     std::span<const uint32_t> packs) {
  std::vector<PackContents> contents(packs.size());
  std::map<uint32_t, PackContents*> by_index;
  for (size_t at = 0; at < packs.size(); ++at) {
    if (std::cmp_greater_equal(packs[at], manifest.root().packs_size()) ||
        !by_index.emplace(packs[at], &contents[at]).second) {
      return Error(Code::kInvalidArgument, "the manifest has no pack ", packs[at]);
    }
  }
  RETURN_IF_ERROR(AddContents(manifest, by_index));
  return contents;
}

Range ScannedFor(const PackContents& pack, Range range) {
  return {range.begin, std::min(pack.length, range.end + kMostBlockRunBytes)};
}

absl::Status ScanPack(const PackContents& pack, Range range, const PackStep& read,
                      const PackStep& take) {
  // Before each window lies the end of the last, for the blocks that are in both.
  ASSIGN_OR_RETURN(const Pages pages, Pages::Allocate(kMostBlockRunBytes + kSlotBytes));
  const std::span<std::byte> buffer = pages.bytes();
  auto next = pack.block_runs.lower_bound(range.begin);
  const auto last = pack.block_runs.lower_bound(range.end);
  const uint64_t end = ScannedFor(pack, range).end;
  for (uint64_t at = range.begin; at < end; at += kSlotBytes) {
    const std::span<std::byte> window =
        buffer.subspan(kMostBlockRunBytes, std::min(kSlotBytes, end - at));
    RETURN_IF_ERROR(read(at, window));
    for (; next != last && next->second.read.stored.end <= at + window.size(); ++next) {
      const Range& stored = next->second.read.stored;
      RETURN_IF_ERROR(next->second.Check(
          buffer.subspan(kMostBlockRunBytes + stored.begin - at, stored.length())));
    }
    if (at < range.end)
      RETURN_IF_ERROR(take(at, window.first(std::min(window.size(), range.end - at))));
    if (next != last) std::ranges::copy(buffer.last(kMostBlockRunBytes), buffer.begin());
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> HasContents(PackStore& packs, const PackContents& pack,
                                 const Fetched& fetched) {
  packs.Collect({pack.id});  // A hole may be in the making.
  ASSIGN_OR_RETURN(const bool there, packs.IsThere(pack.id, pack.length));
  if (!there || packs.Hold(pack.id)->suspect) return false;
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, packs.Open(pack.id, Disk::Mode::kDirect));
  absl::Status status = ScanPack(
      pack, {0, pack.length}, std::bind_front(&File::Read, file),
      [&](uint64_t /*offset*/, std::span<std::byte> bytes) { return fetched(bytes.size()); });
  if (absl::IsDataLoss(status) || absl::IsInternal(status)) return false;
  RETURN_IF_ERROR(status);
  return true;
}

}  // namespace ckptd::server
