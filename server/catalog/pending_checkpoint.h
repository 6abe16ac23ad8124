// A checkpoint while it is being saved: what the ranks declared, and what has reached the disks.
#ifndef CKPTD_SERVER_CATALOG_PENDING_CHECKPOINT_H_
#define CKPTD_SERVER_CATALOG_PENDING_CHECKPOINT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "ckptd/link.pb.h"
#include "common/digest.h"
#include "common/layout/shard.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/content_table.h"
#include "server/catalog/manifest.h"
#include "server/catalog/previous_checkpoint.h"
#include "server/catalog/senders.h"
#include "server/catalog/shard_table.h"
#include "server/store/packs/budget.h"

namespace ckptd::server {

// Shards with equal bytes are one content. Unless the previous checkpoint has it, one of the ranks
// that hold it sends it. Thread-safe.
class PendingCheckpoint {
 public:
  struct Finished {
    ManifestContent manifest;
    std::unique_ptr<PreviousCheckpoint> previous;  // It may be what keeps the inherited packs.
  };

  // Called at the first declaration. It may give null.
  using FindPrevious = std::function<std::unique_ptr<PreviousCheckpoint>()>;

  // What it keeps in memory counts against `memory`.
  PendingCheckpoint(FindPrevious find_previous, Charge memory)
      : find_previous_(std::move(find_previous)), memory_(std::move(memory)) {}

  static absl::Status Closed() { return absl::AbortedError("the save has been sealed"); }

  // The rank's per-rank values may be those of `ranks` ranks, from its own on.
  absl::Status Declare(int32_t rank, int32_t ranks, const v1::DeclareRequest& request,
                       v1::DeclareReply& reply);
  // Shares out what has been declared so far, and adds this rank's share to the reply.
  void Assign(int32_t rank, v1::DeclareReply& reply);

  // Checks that the rank owes the put's pieces.
  absl::Status Expect(int32_t rank, const v1::Request& put);
  // An expected put was written, to one of the save's own packs. Of two landings the first counts.
  void Landed(const v1::Request& put, uint32_t pack, uint64_t offset);
  // Everything fails with this from now on.
  void Refuse(const absl::Status& why);
  // The room for what ranks were given to send, and have not, if it compresses like the puts so
  // far.
  uint64_t owed();
  // Changes whenever a rank gets something done.
  uint64_t activity() const { return activity_; }

  // Ends the declarations, checks that the shards cover their tensors, and counts them.
  absl::Status Close(v1::Summary& summary);
  // Then, once nothing lands any more: checks that the shards are whole, and completes the root.
  absl::StatusOr<Finished> Finish(v1::Root root, std::vector<v1::PackRef> own);

 private:
  // Returns whether it differs from another rank's copy.
  absl::StatusOr<bool> Add(const v1::Shard& shard, Senders::Holder holder, int32_t ranks,
                           bool may_differ) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Gives the row its content and its chain.
  void Store(const v1::Shard& shard, ShardTable::Row& row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t ContentOf(const std::string& digest, uint64_t bytes, const ShardTable::Row& row,
                   PreviousCheckpoint::Packs packs) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets the holder send those of the row's layers that its shard has too.
  void Offer(const v1::Shard& shard, const ShardTable::Row& row, Senders::Holder holder)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<uint64_t> activity_ = 0;
  absl::Mutex mutex_;
  FindPrevious find_previous_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<PreviousCheckpoint> previous_ ABSL_GUARDED_BY(mutex_);

  Charge memory_ ABSL_GUARDED_BY(mutex_);
  uint64_t owed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t put_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t put_on_links_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t uncharged_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  // The finished manifest shares these two.
  const std::shared_ptr<ShardTable> shards_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<ShardTable>();
  const std::shared_ptr<ContentTable> contents_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<ContentTable>();
  absl::flat_hash_map<std::pair<Digest, uint64_t>, const Chain*> chains_ ABSL_GUARDED_BY(mutex_);
  Senders senders_ ABSL_GUARDED_BY(mutex_);
  std::map<int32_t, uint32_t> counts_ ABSL_GUARDED_BY(mutex_);  // Of the shards of each rank.
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);  // For want of room, or of a half-added shard.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_PENDING_CHECKPOINT_H_
