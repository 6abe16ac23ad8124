// The part of a save that makes its differences.
//
// The earlier version of a shard is the handle's reference, or is read back from the run's latest
// checkpoint. Afterwards a reference holds the new version, and serves as the save's copy.
#ifndef CKPTD_CLIENT_RUN_DIFFER_H_
#define CKPTD_CLIENT_RUN_DIFFER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/control/context.h"
#include "client/run/capture.h"
#include "client/run/checkpoint.h"
#include "client/run/comparison.h"
#include "client/run/references.h"
#include "common/wait.h"

namespace ckptd::client {

class Differ {
 public:
  struct Shard {
    const v1::Shard* shard;
    CaptureSource* source;

    DifferenceDraft draft{};  // The caller sets its digests.
    std::byte* reference = nullptr;
    // After Run, if it has a difference: that, and its stored bytes in host memory.
    std::optional<v1::Difference> difference{};
    Region stored{};
    std::vector<Digest> stored_digests{};
    std::vector<std::byte> joined{};  // If they were made in several rooms.
  };
  using Source = std::pair<const v1::Shard*, CaptureSource*>;

  // Chooses among all of a save's sources, and gets room for their references. That is taken off
  // the options' budgets.
  Differ(std::shared_ptr<References> references, std::span<const Source> sources,
         CaptureOptions& options, const std::function<CopyPlace(Memory& gpu)>& place_on);

  // Null if it was not chosen.
  Shard* Find(const CaptureSource& source);
  // Once. Gives each source that has a reference that as its copy.
  absl::Status Run(const CancelCheck& cancel_check);
  void Saved();

  void AddTo(MemoryRanges& memory_ranges) const;
  // Why some shards have no difference, if that is worth telling.
  const std::string& note() const { return note_; }

 private:
  struct Group {
    std::vector<Shard*> shards;
    References::Kept* kept = nullptr;
  };

  absl::Status CompareKept(Memory& memory, const Group& group);
  absl::Status CompareOthers(Memory& memory, const Group& group);
  // What the latest checkpoint has in the shard's place, unless that is the same.
  const ManifestIndex::Stored* EarlierVersionOf(const Shard& shard);
  // Returns whether it has.
  absl::StatusOr<bool> ReadBack(Memory& memory, std::span<const EarlierBytes> pieces);
  absl::Status FinishReferences(Memory& memory, const Group& group);
  absl::Status FinishDifferences();

  const std::shared_ptr<References> references_;
  const std::shared_ptr<Context> context_ = references_->context();
  std::deque<Shard> shards_;
  std::map<const CaptureSource*, Shard*> by_source_;
  std::map<Memory*, Group> groups_;
  std::optional<Comparison> comparison_;
  std::string note_;

  Progress progress_;
  bool looked_up_ = false;
  std::unique_ptr<Checkpoint> latest_;  // Null if it cannot be read.
  ManifestIndex latest_shards_;
  std::map<const DifferenceDraft*, const ManifestIndex::Stored*> earlier_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_DIFFER_H_
