// A checkpoint while it is being saved: what the ranks declared, and what has reached the disks.
#ifndef CKPTD_SERVER_CATALOG_DRAFT_H_
#define CKPTD_SERVER_CATALOG_DRAFT_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "ckptd/link.pb.h"
#include "common/digest.h"
#include "common/shard.h"
#include "server/catalog/base.h"
#include "server/catalog/manifest.h"
#include "server/catalog/reader.h"
#include "server/catalog/senders.h"
#include "server/store/pack_writer.h"

namespace ckptd::server {

// Shards with equal bytes are one content. Unless the base has it, one of the ranks that hold it
// sends it. Dropping a draft frees its packs, unless they were committed. Thread-safe.
class Draft {
 public:
  struct Finished {
    ManifestContent manifest;  // Its summary has the sizes and counts.
    PackHolds packs;
    Charge space;
  };

  // Called at the first declaration. It may give null.
  using FindBase = std::function<std::unique_ptr<Base>()>;

  // What it puts on the disks counts against `space`, and what it keeps in memory against `memory`.
  Draft(Packs& packs, FindBase find_base, Charge space, Charge memory)
      : packs_(packs),
        find_base_(std::move(find_base)),
        space_(std::move(space)),
        memory_(std::move(memory)),
        writer_(packs) {}

  // Before anything is put: sets space aside for this many bytes.
  absl::Status Reserve(uint64_t bytes);
  absl::Status Declare(int32_t rank, const v1::DeclareRequest& request, v1::DeclareReply& reply);
  // Shares out what has been declared so far, and adds this rank's share to the reply.
  void Assign(int32_t rank, v1::DeclareReply& reply);

  // Checks that the rank owes the put's pieces, and finds room for a slot of `bytes`.
  absl::StatusOr<PackWriter::Place> Place(int32_t rank, const v1::Request& put, uint64_t bytes);
  // The put was written to its place. A piece may land twice, when a link broke before its reply.
  void Landed(const v1::Request& put, const PackWriter::Place& place);

  // Changes whenever a rank gets something done.
  uint64_t activity() const { return activity_; }

  // Checks that the shards are whole and cover their tensors, then makes the packs durable.
  // Nothing can be added afterwards, and the draft holds no pack any more.
  absl::StatusOr<Finished> Finish();

 private:
  struct Landing {
    uint32_t pack;
    uint64_t pack_offset;
    uint64_t length;
    absl::InlinedVector<Digest, 1> digests;
  };
  struct Content {
    v1::Shard* first;  // For its digest, and its name.
    uint64_t bytes;
    size_t uses = 0;                       // By shards. A lower rank's copy may displace the last.
    std::map<uint64_t, Landing> landings;  // By offset in the shard.
    std::optional<Base::Stored> inherited;
  };
  struct Declared {
    v1::Shard* shard;  // In the arena.
    int32_t rank;      // The lowest that has declared these bytes.
    bool may_differ;
    size_t content = 0;
  };
  using Shards =
      std::map<std::tuple<absl::string_view, int32_t, Shape, Shape>, Declared>;  // Name, rank, box.

  // Returns whether it differs from another rank's copy.
  absl::StatusOr<bool> Add(const v1::Shard& shard, Senders::Holder holder, bool may_differ)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status NeedSpace(uint64_t total) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<size_t> ContentOf(v1::Shard& shard) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckEntries(v1::Summary& summary) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Appends the content's digests, and gives its first shard its extents and first block.
  static absl::Status Locate(const Content& content, std::vector<Digest>& digests);

  Packs& packs_;
  std::atomic<uint64_t> activity_ = 0;
  absl::Mutex mutex_;
  FindBase find_base_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Base> base_ ABSL_GUARDED_BY(mutex_);
  Charge space_ ABSL_GUARDED_BY(mutex_);
  Charge memory_ ABSL_GUARDED_BY(mutex_);
  std::optional<PackWriter> writer_ ABSL_GUARDED_BY(mutex_);  // Until it is finished.
  const std::shared_ptr<google::protobuf::Arena> arena_ =
      std::make_shared<google::protobuf::Arena>();
  Shards shards_ ABSL_GUARDED_BY(mutex_);
  std::deque<Content> contents_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::pair<absl::string_view, uint64_t>, size_t> by_digest_
      ABSL_GUARDED_BY(mutex_);
  Senders senders_ ABSL_GUARDED_BY(mutex_);
  std::map<int32_t, uint32_t> counts_ ABSL_GUARDED_BY(mutex_);  // Of the shards of each rank.
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);  // For want of room, or of a half-added shard.
  uint64_t placed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t unplaced_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_DRAFT_H_
