// Bringing a state that is in use to a checkpoint, with the shortest pause.
//
// The fetch hashes the state. For each part of it that is a known version of its stored shard, it
// reads the differences since. Any other part is read whole, into memory of its own. The apply
// then needs nothing from the server.
#ifndef CKPTD_CLIENT_RUN_UPDATE_H_
#define CKPTD_CLIENT_RUN_UPDATE_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/run/checkpoint.h"
#include "client/run/patches.h"

namespace ckptd::client {

// Keeps the state's memory alive until it is destroyed. Thread-safe.
class Update {
 public:
  // It only reads the state.
  static absl::StatusOr<std::unique_ptr<Update>> Fetch(Checkpoint& checkpoint, const State& state,
                                                       const RestoreOptions& options);

  // Once. Aborted, with nothing written, if the state has changed since the fetch.
  absl::StatusOr<Report> Apply(void* stream);

 private:
  // Reads, with a digest of the region of each.
  struct Parts {
    std::vector<const ShardRead*> reads;
    std::vector<Digest> digests;

    void Add(const ShardRead* read, Digest digest);
  };
  // The regions in one Memory.
  struct Group {
    explicit Group(Memory& where) : memory(where), of_shards(where), of_parts(where) {}

    Memory& memory;
    Parts known;    // As they were at the fetch: those that are current, or get patches.
    Parts checked;  // As they must be in the end.
    Parts partial;  // As they were: those that get patches, and have no digest in the manifest.
    Patches of_shards;
    Patches of_parts;
    std::vector<const ShardRead*> replaced;
    RestorePlan copies;  // For each of those, where its new bytes wait.
    std::vector<std::shared_ptr<std::byte>> rooms;
  };

  Update(std::shared_ptr<Context> context, bool peek) : context_(std::move(context)), peek_(peek) {}

  absl::Status Classify(Group& group, std::span<const ShardRead* const> reads);
  absl::Status ReadCopies(Group& group, Checkpoint& checkpoint, const RestoreOptions& options);
  absl::Status Change(const Group& group);
  absl::Status PatchParts(const Group& group);
  absl::Status CopyIn(const Group& group);
  void Remember(const Parts& parts);

  const std::shared_ptr<Context> context_;
  const bool peek_;
  State views_;
  ManifestIndex shards_;
  RestorePlan plan_;
  Report report_;
  absl::Mutex mutex_;
  std::optional<std::deque<Group>> groups_ ABSL_GUARDED_BY(mutex_);  // Until it is applied.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_UPDATE_H_
