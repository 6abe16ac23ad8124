#include "server/data/slot_digests.h"

#include <algorithm>
#include <memory>

namespace ckptd::server {

SlotDigests::SlotDigests(Pieces pieces) : pieces_(std::move(pieces)) {
  for (const std::span<std::byte> piece : pieces_) {
    starts_.push_back(starts_.back() + BlockCount(piece.size()));
  }
  digests_.reserve(starts_.back());
}

void SlotDigests::Arrived(const std::byte* end) {
  for (; next_ < pieces_.size(); ++next_) {
    while (digests_.size() < starts_[next_ + 1]) {
      const auto rest = pieces_[next_].subspan((digests_.size() - starts_[next_]) * kBlockBytes);
      const auto block = rest.first(std::min(rest.size(), kBlockBytes));
      if (std::to_address(block.end()) > end) return;
      digests_.push_back(Hash(block.data(), block.size()));
    }
  }
}

std::span<const Digest> SlotDigests::Of(size_t piece) {
  while (next_ <= piece) Arrived(std::to_address(pieces_[next_].end()));
  return std::span(digests_).subspan(starts_[piece], starts_[piece + 1] - starts_[piece]);
}

}  // namespace ckptd::server
