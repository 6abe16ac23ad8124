// The digests of a slot's pieces. Where the lane's own thread brings the bytes, they are hashed as
// they arrive, from the core's cache, which is about twice as fast as from memory.
#ifndef CKPTD_SERVER_DATA_SLOT_DIGESTS_H_
#define CKPTD_SERVER_DATA_SLOT_DIGESTS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "common/digest.h"
#include "common/limits.h"

namespace ckptd::server {

using Pieces = std::vector<std::span<std::byte>>;

// How much to bring in between two calls of Arrived.
inline constexpr uint64_t kCachedBytes = 256 * kKiB;

class SlotDigests {
 public:
  // The piece is the stored form of `length` bytes, as for HashStoredBlocks.
  void Add(std::span<std::byte> piece, std::span<const uint32_t> block_sizes, uint64_t length);

  const Pieces& pieces() const { return pieces_; }
  size_t blocks() const { return blocks_.size(); }
  // All of the pieces that lies before `end` is in place.
  void Arrived(const std::byte* end);
  // Once all pieces are in place.
  std::span<const Digest> Of(size_t piece);

 private:
  struct Block {
    std::span<const std::byte> stored;
    uint32_t length;
  };

  void HashNext();

  Pieces pieces_;
  std::vector<size_t> starts_ = {0};  // Each piece's first block.
  std::vector<Block> blocks_;
  std::vector<Digest> digests_;  // Of those that have been hashed.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_SLOT_DIGESTS_H_
