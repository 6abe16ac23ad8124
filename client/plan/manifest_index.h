// Shards of a checkpoint's manifest, as the client has read them.
#ifndef CKPTD_CLIENT_PLAN_MANIFEST_INDEX_H_
#define CKPTD_CLIENT_PLAN_MANIFEST_INDEX_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ckptd/control.pb.h"
#include "common/status.h"

namespace ckptd::client {

// There may be millions, so they are parsed in parallel, live in arenas, and are found by a hash of
// their name.
class ManifestIndex {
 public:
  struct Stored {
    const v1::Shard& shard;
    uint64_t number;  // Its place in the manifest.
    int64_t reach;    // Along the first axis, of it and those before it in its entry.
    const Stored* differences = nullptr;  // The stored bytes of each.

    const Stored& Layer(int layer) const { return layer == 0 ? *this : differences[layer - 1]; }
  };

  // Asks the server for one page.
  using FetchPage = std::function<absl::Status(const v1::ReadManifestRequest& request,
                                               v1::ReadManifestReply& reply)>;

  ~ManifestIndex();

  // Appends all pages of the answer. Each request must be for later names than the last. One whose
  // call failed has its cursor where it can go on.
  absl::Status Read(v1::ReadManifestRequest& request, const FetchPage& fetch);

  // By name, rank and offset.
  std::span<const Stored> all() const { return shards_; }
  std::span<const Stored> Named(absl::string_view name) const;

 private:
  absl::Status Index(const v1::Shard& shard, uint64_t number);
  // Those of whole parts, which follow one another from the shard `number` on.
  absl::Status AddParts(const std::vector<std::string>& parts, uint64_t number);

  google::protobuf::Arena arena_;
  std::vector<std::unique_ptr<google::protobuf::Arena>> part_arenas_;
  std::vector<Stored> shards_;
  std::deque<std::vector<Stored>> differences_;
  absl::flat_hash_map<absl::string_view, std::pair<size_t, size_t>>
      by_name_;  // The first, and how many.
};

// Of those with one name, the ones that have this rank or kShared.
std::span<const ManifestIndex::Stored> OfRank(std::span<const ManifestIndex::Stored> named,
                                              int32_t rank);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_MANIFEST_INDEX_H_
