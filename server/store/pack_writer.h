// The packs of one save: where each slot goes, and making them durable.
#ifndef CKPTD_SERVER_STORE_PACK_WRITER_H_
#define CKPTD_SERVER_STORE_PACK_WRITER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/store/packs.h"

namespace ckptd::server {

// Slots go in turn to packs in each data directory. Not thread-safe.
class PackWriter {
 public:
  struct Place {
    uint32_t pack;  // Counted from 0 within the save.
    uint64_t offset;
    std::shared_ptr<File> file;
  };
  struct Written {
    PackHold hold;
    uint64_t length;
  };

  explicit PackWriter(Packs& packs) : packs_(packs), current_(packs.spread().size()) {}

  // Makes packs for this much ahead of time. Those that stay empty are dropped at the end.
  absl::Status Reserve(uint64_t bytes);
  // `bytes` is a multiple of kDiskAlignment. `expected` is how much the save has yet to place,
  // which sizes a new pack.
  absl::StatusOr<Place> Allocate(uint64_t bytes, uint64_t expected);

  // What its packs take on the disks, filled or not.
  uint64_t allocated() const { return allocated_; }

  // Trims and syncs the packs, then their directories. The writes must have completed.
  absl::StatusOr<std::vector<Written>> Finish();

 private:
  struct Open {
    Packs::NewPack pack;
    size_t directory;
    uint64_t used = 0;
  };

  absl::StatusOr<Place> AllocateAnywhere(uint64_t bytes, uint64_t expected);
  absl::StatusOr<Place> AllocateIn(size_t stream, uint64_t bytes, uint64_t expected);

  Packs& packs_;
  uint64_t allocated_ = 0;
  std::vector<Open> open_;
  std::vector<Open> reserved_;
  std::vector<std::optional<uint32_t>> current_;  // The packs being filled, as they are spread.
  size_t turn_ = Id::Random().bytes[0];           // So that small saves spread out too.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACK_WRITER_H_
