// The packs of one save: where each slot goes, and making them durable.
#ifndef CKPTD_SERVER_STORE_PACKS_PACK_WRITER_H_
#define CKPTD_SERVER_STORE_PACKS_PACK_WRITER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ckptd/manifest.pb.h"
#include "common/id.h"
#include "common/status.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

// Where a slot is written.
struct PackLocation {
  uint32_t pack;  // Counted from 0 within the save.
  uint64_t offset;
  std::shared_ptr<File> file;
  Id id;
  uint64_t capacity;
};

// Slots go in turn to packs on each of the volumes that take packs when the save begins. Not
// thread-safe.
class PackWriter {
 public:
  PackWriter(PackStore& packs, std::function<Id()> new_id);

  // Makes packs for this much ahead of time. Those that stay empty are dropped at the end.
  absl::Status Reserve(uint64_t bytes);
  // `bytes` is a multiple of kDiskAlignment. `expected` is how much the save has yet to place,
  // which sizes a new pack.
  absl::StatusOr<PackLocation> Allocate(uint64_t bytes, uint64_t expected);

  // Instead of Allocate, for a copy of another writer's packs.
  absl::StatusOr<PackLocation> Follow(const Id& id, uint64_t capacity, uint64_t offset,
                                      uint64_t bytes);
  // What its packs take on the disks, filled or not.
  uint64_t allocated() const { return allocated_; }
  // Whether it may have made packs that Finish does not return.
  bool has_spares() const { return !reserved_.empty() || failed_; }

  // Of all the packs that it has tried to make.
  const std::vector<Id>& ids() const { return ids_; }

  // Trims and syncs the packs, then their directories. The writes must have completed.
  // It holds them until it is destroyed.
  absl::StatusOr<std::vector<v1::PackRef>> Finish();

 private:
  struct Open {
    PackStore::NewPack pack;
    VolumeRef volume;
    uint64_t used = 0;
  };

  absl::StatusOr<PackLocation> AllocateAnywhere(uint64_t bytes, uint64_t expected);
  absl::StatusOr<PackLocation> AllocateIn(size_t stream, uint64_t bytes, uint64_t expected);

  void TakeNewVolumes();
  bool MayGoElsewhere(const absl::Status& failure, const VolumeRef& volume) const;
  Id NewId() { return ids_.emplace_back(new_id_()); }
  PackLocation LocationIn(uint32_t pack, uint64_t offset) const;

  PackStore& packs_;
  std::function<Id()> new_id_;
  std::vector<Id> ids_;
  uint64_t allocated_ = 0;
  bool failed_ = false;  // To make a pack, which may exist all the same.
  std::vector<Open> open_;
  std::vector<Open> reserved_;
  // One of each for every pack that is being filled side by side.
  std::vector<VolumeRef> volumes_;
  std::vector<std::optional<uint32_t>> current_;

  size_t turn_ = Id::Random().bytes[0];  // So that small saves spread out too.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_PACK_WRITER_H_
