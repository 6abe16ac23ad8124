// The distinct bytes of one save, and where they are stored. Shards with equal bytes are one
// content.
#ifndef CKPTD_SERVER_CATALOG_CONTENT_TABLE_H_
#define CKPTD_SERVER_CATALOG_CONTENT_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory_resource>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "ckptd/link.pb.h"
#include "ckptd/manifest.pb.h"
#include "common/digest.h"
#include "common/layout/ranges.h"
#include "server/catalog/pack_list.h"
#include "server/catalog/previous_checkpoint.h"
#include "server/catalog/shard_table.h"

namespace ckptd::server {

// The differences of the shards that have one content digest.
struct Chain {
  struct Link {
    v1::Difference difference;  // Without its stored bytes,
    size_t content;             // which are this.
  };

  size_t base;
  std::vector<Link> links;
};

// Contents are numbered from 0. Not thread-safe, but for const calls.
class ContentTable {
 public:
  // Whole blocks that lie together in a pack.
  struct Landing {
    uint32_t pack;
    Range stored;
    uint64_t length;
    std::span<const uint32_t> block_sizes;
    std::span<const Digest> digests;
    bool inherited = false;  // The pack is one of the previous checkpoint's.
  };
  struct Content {
    Digest digest;
    uint64_t bytes;
    const ShardTable::Row* first;               // For its name.
    std::pmr::map<uint64_t, Landing> landings;  // By offset in the shard.
    size_t uses = 0;         // By shards. A lower rank's copy may displace the last.
    bool inherited = false;  // All of it lies in the previous checkpoint's packs.
    uint64_t first_block = 0;
  };

  // Returns its number, and whether it is new.
  std::pair<size_t, bool> Place(const Digest& digest, uint64_t bytes, const ShardTable::Row& row);
  Content& operator[](size_t number) { return contents_[number]; }
  const Chain* Add(Chain chain) { return &chains_.emplace_back(std::move(chain)); }
  // Of what the row's shard was saved with.
  Digest DigestOf(const ShardTable::Row& row) const;
  // Adds to the uses of each of the row's layers.
  void CountUse(const ShardTable::Row& row, int count);

  void Inherit(size_t number, const PreviousCheckpoint::Stored& stored);
  // A piece that overlaps an earlier one does not count.
  void Land(const v1::Request& put, uint32_t pack, uint64_t offset);

  // Once nothing lands any more: takes the blocks that were left out from `previous`, checks that
  // those in use are whole, lists their packs and their blocks' digests, and counts what they take.
  absl::Status Finish(const PreviousCheckpoint* previous, PackList& packs,
                      std::vector<Digest>& digests, v1::Summary& summary);
  // Then this sets the digest, extents, first block and differences of the row's shard.
  void Describe(const ShardTable::Row& row, v1::Shard& shard) const;

 private:
  template <typename T>
  std::span<const T> Keep(const void* values, size_t count);
  // Of the stored bytes, those in the ranges.
  void Refer(Content& content, const PreviousCheckpoint::Stored& stored, const Ranges& ranges);
  void DescribeLayer(size_t number, v1::Shard& layer) const;

  std::pmr::monotonic_buffer_resource memory_;
  std::deque<Content> contents_;
  std::deque<Chain> chains_;
  absl::flat_hash_map<std::pair<Digest, uint64_t>, size_t> by_digest_and_length_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CONTENT_TABLE_H_
