// The shards that the ranks of one save have declared.
#ifndef CKPTD_SERVER_CATALOG_SHARD_TABLE_H_
#define CKPTD_SERVER_CATALOG_SHARD_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory_resource>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ckptd/manifest.pb.h"
#include "common/layout/box.h"

namespace ckptd::server {

struct Chain;

// There may be millions, so each is a flat row, and a message only while it is written. Not
// thread-safe, but for const calls.
class ShardTable {
 public:
  struct Row {
    absl::string_view name;
    std::span<const int64_t> numbers;  // The shape, the offset and the size.
    int32_t rank;                      // Or kShared.
    uint8_t dtype;                     // Its place in kDTypes.
    bool blob;
    bool first_of_name = false;
    bool has_namesakes = false;

    // These are the caller's.
    bool may_differ = false;
    int32_t declarer;  // The lowest rank that has declared these bytes.
    size_t content = 0;
    const Chain* chain = nullptr;
  };

  // Finds the row with the shard's name, rank and box, or adds one, and says whether it did. Blobs
  // of any length share a row. Fails if the shard does not agree with the others of its name. It
  // must have passed CheckShard.
  absl::StatusOr<std::pair<Row*, bool>> Place(const v1::Shard& shard, int32_t declarer);
  // Gives the row the length of another rank's blob.
  void Resize(Row& row, const v1::Shard& shard) { row.numbers = KeepNumbers(shard); }

  // Once all are placed: puts them in a manifest's order, checks that they cover their tensors, and
  // counts them.
  absl::Status Close(v1::Summary& summary);
  std::span<const Row* const> ordered() const { return ordered_; }

  // Sets all that a rank declares but the digest, in a shard that is clear.
  static void Describe(const Row& row, v1::Shard& shard);
  static v1::Shard Described(const Row& row);

 private:
  using Key = std::tuple<const Row*, int32_t, Shape, Shape>;  // The name's first row, rank and box.

  // It has its hash at hand, so that the table grows without reading the names.
  struct Name {
    absl::string_view text;
    size_t hash = absl::HashOf(text);

    bool operator==(const Name& other) const { return hash == other.hash && text == other.text; }
    template <typename State>
    friend State AbslHashValue(State state, const Name& name) {
      return State::combine(std::move(state), name.hash);
    }
  };

  std::span<const int64_t> KeepNumbers(const v1::Shard& shard);
  Row* Append(const v1::Shard& shard, int32_t declarer);
  void Order();

  std::pmr::monotonic_buffer_resource memory_;
  std::deque<Row> rows_;
  absl::flat_hash_map<Name, Row*> first_by_name_;
  std::map<Key, Row*> namesakes_;  // All rows of the names that were declared more than once.
  std::vector<const Row*> ordered_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_SHARD_TABLE_H_
