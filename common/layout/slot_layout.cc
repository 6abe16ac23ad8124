#include "common/layout/slot_layout.h"

#include <algorithm>

namespace ckptd {

uint64_t ReadLayout::Used() const {
  return reads_.empty() ? 0 : reads_.back().slot_offset + reads_.back().length;
}

bool ReadLayout::Joins(uint32_t pack, uint64_t begin) const {
  if (reads_.empty()) return false;
  const Read& last = reads_.back();
  return last.pack == pack && begin >= last.offset &&
         RoundDown(begin, kDiskAlignment) <= last.offset + last.length;
}

uint64_t ReadLayout::Landing(uint32_t pack, uint64_t begin) const {
  return Joins(pack, begin) ? reads_.back().slot_offset + (begin - reads_.back().offset)
                            : Used() + begin % kDiskAlignment;
}

uint64_t ReadLayout::Room(uint32_t pack, uint64_t begin) const {
  const uint64_t limit = RoundDown(reserved_from_, kDiskAlignment);
  return limit - std::min(limit, Landing(pack, begin));
}

std::optional<uint64_t> ReadLayout::Add(const PackRead& source) {
  const uint32_t pack = source.pack;
  const auto [begin, end] = source.stored;
  if (end <= begin || end - begin > Room(pack, begin) ||
      encoded_blocks_ + source.block_sizes.size() > kMaxBlocksPerSlot) {
    return std::nullopt;
  }
  encoded_blocks_ += source.block_sizes.size();
  const uint64_t landing = Landing(pack, begin);
  if (!Joins(pack, begin)) reads_.push_back({pack, RoundDown(begin, kDiskAlignment), 0, Used()});
  Read& read = reads_.back();
  read.length = std::max(read.length, RoundUp(end, kDiskAlignment) - read.offset);
  return landing;
}

std::optional<uint64_t> ReadLayout::Reserve(uint64_t bytes) {
  if (bytes > reserved_from_ - Used()) return std::nullopt;
  return reserved_from_ -= bytes;
}

}  // namespace ckptd
