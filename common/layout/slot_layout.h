// Where bytes lie in a slot. Clients plan with the same rules that the server then applies.
#ifndef CKPTD_COMMON_LAYOUT_SLOT_LAYOUT_H_
#define CKPTD_COMMON_LAYOUT_SLOT_LAYOUT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "common/layout/extents.h"
#include "common/limits.h"

namespace ckptd {

// In a put, where the next piece starts when the slot is filled up to `used`.
constexpr uint64_t NextPieceOffset(uint64_t used) { return RoundUp(used, kPieceAlignment); }

// The disk reads that fill one slot for a get. Each is aligned on disk and in the slot, and ranges
// that follow each other in a pack share one.
class ReadLayout {
 public:
  struct Read {
    uint32_t pack;
    uint64_t offset;
    uint64_t length;
    uint64_t slot_offset;
  };

  // How many bytes of a pack, from `begin` on, would still fit.
  uint64_t Room(uint32_t pack, uint64_t begin) const;

  // Places its stored bytes. Returns where the first lands, or nothing if they don't fit.
  std::optional<uint64_t> Add(const PackRead& source);

  // Sets room aside for a piece to be gathered into. It is taken from the slot's end.
  std::optional<uint64_t> Reserve(uint64_t bytes);

  const std::vector<Read>& reads() const { return reads_; }

 private:
  bool Joins(uint32_t pack, uint64_t begin) const;
  uint64_t Landing(uint32_t pack, uint64_t begin) const;
  uint64_t Used() const;

  std::vector<Read> reads_;
  uint64_t reserved_from_ = kSlotBytes;
  size_t encoded_blocks_ = 0;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_SLOT_LAYOUT_H_
