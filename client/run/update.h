// Bringing a state that is in use to a checkpoint, with the shortest pause.
//
// The fetch hashes the state. For each part of it that is a known version of its stored shard, it
// reads the differences since. What any other part lacks is read into memory of its own. The apply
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
#include "client/run/region_digests.h"
#include "client/run/replacements.h"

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
  // The regions in one Memory.
  struct Group {
    Group(Memory& where, MemoryMap& memories)
        : memory(where), of_shards(where), of_parts(where), replaced(where, memories) {}

    Memory& memory;
    ExpectedDigests before;   // Of those of which some bytes are to stay.
    ExpectedDigests after;    // Of those that may change, where it is known.
    ExpectedDigests partial;  // As they were: the parts of shards that get patches.
    Patches of_shards;
    Patches of_parts;
    Replacements replaced;
  };

  Update(std::shared_ptr<Context> context, bool peek) : context_(std::move(context)), peek_(peek) {}

  // Returns the reads whose regions are no known version.
  absl::StatusOr<std::vector<const ShardRead*>> Classify(Group& group,
                                                         std::span<const ShardRead* const> reads);
  static absl::Status PlanReplacements(Group& group, std::span<const ShardRead* const> unknown,
                                       Checkpoint& checkpoint, const Progress& progress);
  absl::Status Change(const Group& group);
  absl::Status PatchParts(const Group& group);
  void Remember(const ShardRead& read, Digest digest);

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
