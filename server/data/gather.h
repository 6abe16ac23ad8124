// Making a get's piece from parts of blocks, which are decoded and checked first. Readers that want
// other parts of the same blocks, as those of a matrix's columns do, share that work.
#ifndef CKPTD_SERVER_DATA_GATHER_H_
#define CKPTD_SERVER_DATA_GATHER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "ckptd/link.pb.h"
#include "common/digest.h"
#include "common/layout/extents.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/store/packs/block_cache.h"

namespace ckptd::server {

// The reader and the piece must outlive it. The piece's runs do not overlap.
class Gather {
 public:
  // `stored` is the slot's room for the source, and `gathered` that for the piece.
  Gather(CheckpointReader& reader, const v1::Piece& piece, const PackRead& source,
         std::span<std::byte> stored, std::span<std::byte> gathered);

  // Once the source's pack has been opened. Returns whether other readers have brought all of the
  // blocks, so that the pack need not be read.
  absl::StatusOr<bool> Prepare();
  // With `unread`, the source is not in the slot, and those blocks that it takes are read from
  // there.
  absl::Status Run(File* unread);

 private:
  struct Block {
    Range stored;  // In the pack.
    Range bytes;   // In the shard.
    Digest expected{};
    std::shared_ptr<BlockCache::Block> shared{};
  };

  BlockCache::Key KeyOf(const Block& block) const;
  // Puts the block's bytes in `room`, and checks them.
  absl::Status Load(size_t index, File* unread, std::span<std::byte> room) const;
  // From its shared copy, if it has one that is sound.
  absl::Status CutBlock(size_t index, File* unread);
  void Cut(const Block& block, std::span<const std::byte> bytes) const;

  CheckpointReader& reader_;
  const v1::Piece& piece_;
  const uint32_t pack_;
  const uint64_t first_block_;
  const std::span<std::byte> stored_;
  const std::span<std::byte> gathered_;
  std::shared_ptr<BlockCache> cache_;
  std::vector<Block> blocks_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_GATHER_H_
