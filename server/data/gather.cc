#include "server/data/gather.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "common/codec/codec.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::server {

Gather::Gather(CheckpointReader& reader, const v1::Piece& piece, const PackRead& source,
               std::span<std::byte> stored, std::span<std::byte> gathered)
    : reader_(reader),
      piece_(piece),
      pack_(source.pack),
      first_block_(source.first_block),
      stored_(stored),
      gathered_(gathered) {
  uint64_t place = source.stored.begin;
  for (uint64_t at = source.bytes.begin; at < source.bytes.end; at += kBlockBytes) {
    const Range bytes = {at, std::min(at + kBlockBytes, source.bytes.end)};
    const uint64_t size = source.encoded() ? source.block_sizes[blocks_.size()] : bytes.length();
    blocks_.push_back({{place, place + size}, bytes});
    place += size;
  }
}

BlockCache::Key Gather::KeyOf(const Block& block) const {
  return {reader_.PackId(pack_), block.stored.begin, block.expected};
}

absl::StatusOr<bool> Gather::Prepare() {
  ASSIGN_OR_RETURN(const std::vector<Digest> expected,
                   reader_.manifest().ReadDigests(first_block_, blocks_.size()));
  cache_ = reader_.SharedBlocks();
  bool all = cache_ != nullptr;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    Block& block = blocks_[index];
    block.expected = expected[index];
    if (all) block.shared = cache_->Find(KeyOf(block));
    all = block.shared != nullptr;
  }
  return all;
}

absl::Status Gather::Run(File* unread) {
  // Those that another reader is at work on come last, so that both go on with different ones.
  std::vector<size_t> awaited;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    Block& block = blocks_[index];
    BlockCache::Claim claim{block.shared};
    if (cache_ != nullptr && claim.block == nullptr) claim = cache_->FindOrClaim(KeyOf(block));
    block.shared = claim.block;
    if (claim.mine) {
      bool sound = false;
      const absl::Cleanup filled = [&] { claim.block->Filled(sound); };
      RETURN_IF_ERROR(Load(index, unread, claim.block->bytes()));
      sound = true;
    }
    if (claim.block != nullptr && claim.block->filling()) {
      awaited.push_back(index);
    } else {
      RETURN_IF_ERROR(CutBlock(index, unread));
    }
  }
  for (const size_t index : awaited) RETURN_IF_ERROR(CutBlock(index, unread));
  return absl::OkStatus();
}

absl::Status Gather::CutBlock(size_t index, File* unread) {
  const std::shared_ptr<BlockCache::Block> shared = std::move(blocks_[index].shared);
  if (shared != nullptr && shared->AwaitSound()) {
    Cut(blocks_[index], shared->bytes());
    return absl::OkStatus();
  }
  alignas(64) std::array<std::byte, kBlockBytes> room;
  RETURN_IF_ERROR(Load(index, unread, room));
  Cut(blocks_[index], room);
  return absl::OkStatus();
}

absl::Status Gather::Load(size_t index, File* unread, std::span<std::byte> room) const {
  const Block& block = blocks_[index];
  room = room.first(block.bytes.length());
  const std::span<std::byte> stored =
      stored_.subspan(block.stored.begin - blocks_[0].stored.begin, block.stored.length());
  const bool straight = unread != nullptr && stored.size() == room.size();
  if (unread != nullptr)
    RETURN_IF_ERROR(unread->Read(block.stored.begin, straight ? room : stored));
  const Digest found =
      straight || DecodeBlock(stored, room) ? Hash(room.data(), room.size()) : kNoDigest;
  // Another copy of the manifest may know better.
  return DigestsMatch({&found, 1}, AsBytes({&block.expected, 1}))
             ? absl::OkStatus()
             : reader_.manifest().CheckDigests(first_block_ + index, {&found, 1});
}

void Gather::Cut(const Block& block, std::span<const std::byte> bytes) const {
  const uint64_t length = piece_.length();
  const uint64_t stride = piece_.repeats() > 0 ? piece_.stride() : length;
  const uint64_t passed = block.bytes.begin - std::min(block.bytes.begin, piece_.offset());
  for (uint64_t run = passed / stride; run <= piece_.repeats(); ++run) {
    const uint64_t start = piece_.offset() + run * stride;
    if (start >= block.bytes.end) break;
    const uint64_t begin = std::max(start, block.bytes.begin);
    const uint64_t end = std::min(start + length, block.bytes.end);
    if (begin >= end) continue;
    std::memcpy(&gathered_[run * length + (begin - start)], &bytes[begin - block.bytes.begin],
                end - begin);
  }
}

}  // namespace ckptd::server
