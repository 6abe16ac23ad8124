#include "server/data/slot_digests.h"

#include <algorithm>
#include <memory>

#include "common/codec/codec.h"

namespace ckptd::server {

void SlotDigests::Add(std::span<std::byte> piece, std::span<const uint32_t> block_sizes,
                      uint64_t length) {
  pieces_.push_back(piece);
  for (uint64_t block = 0; block < BlockCount(length); ++block) {
    const auto raw = static_cast<uint32_t>(std::min(length - block * kBlockBytes, kBlockBytes));
    const uint32_t size = block_sizes.empty() ? raw : block_sizes[block];
    blocks_.push_back({piece.first(size), raw});
    piece = piece.subspan(size);
  }
  starts_.push_back(blocks_.size());
}

void SlotDigests::HashNext() {
  const Block& block = blocks_[digests_.size()];
  digests_.push_back(HashStoredBlock(block.stored, block.length));
}

void SlotDigests::Arrived(const std::byte* end) {
  while (digests_.size() < blocks_.size() &&
         std::to_address(blocks_[digests_.size()].stored.end()) <= end) {
    HashNext();
  }
}

std::span<const Digest> SlotDigests::Of(size_t piece) {
  while (digests_.size() < starts_[piece + 1]) HashNext();
  return std::span(digests_).subspan(starts_[piece], starts_[piece + 1] - starts_[piece]);
}

}  // namespace ckptd::server
