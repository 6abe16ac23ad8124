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
  };
  struct Content {
    Digest digest;
    uint64_t bytes;
    const ShardTable::Row* first;               // For its name.
    std::pmr::map<uint64_t, Landing> landings;  // By offset in the shard.
    size_t uses = 0;         // By shards. A lower rank's copy may displace the last.
    bool inherited = false;  // It landed in the previous checkpoint's packs.
    uint64_t first_block = 0;
  };

  // Returns its number, and whether it is new.
  std::pair<size_t, bool> Place(const Digest& digest, uint64_t bytes, const ShardTable::Row& row);
  Content& operator[](size_t number) { return contents_[number]; }

  void Inherit(size_t number, const PreviousCheckpoint::Stored& stored);
  // A piece that overlaps an earlier one does not count.
  void Land(const v1::Request& put, uint32_t pack, uint64_t offset);

  // Once nothing lands any more: checks that those in use are whole, lists their packs and their
  // blocks' digests, and counts what they take.
  absl::Status Finish(PackList& packs, std::vector<Digest>& digests, v1::Summary& summary);
  // Then this sets a shard's digest, extents and first block.
  void Describe(size_t number, v1::Shard& shard) const;

 private:
  template <typename T>
  std::span<const T> Keep(const void* values, size_t count);

  std::pmr::monotonic_buffer_resource memory_;
  std::deque<Content> contents_;
  absl::flat_hash_map<std::pair<Digest, uint64_t>, size_t> by_digest_and_length_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_CONTENT_TABLE_H_
