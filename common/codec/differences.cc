#include "common/codec/differences.h"

#include <cstring>

namespace ckptd {
namespace {

uint32_t LengthOfBlock(uint64_t length, uint64_t block) {
  return std::min(kBlockBytes, length - block * kBlockBytes);
}

// Calls `visit(place, value)` for each word of the block's XOR that is not 0.
template <typename Visit>
void ForEachDifferingWord(const SegmentPair& pair, uint64_t block, const Visit& visit) {
  const uint32_t length = LengthOfBlock(pair.length, block);
  const auto compare = [&](uint32_t at, size_t bytes) {
    uint64_t now = 0;
    uint64_t before = 0;
    std::memcpy(&now, pair.now + block * kBlockBytes + at, bytes);
    std::memcpy(&before, pair.before + block * kBlockBytes + at, bytes);
    uint32_t place = at / 2;
    for (uint64_t four = now ^ before; four != 0; four >>= 16, ++place) {
      if ((four & 0xFFFF) != 0) visit(place, static_cast<uint32_t>(four & 0xFFFF));
    }
  };
  const uint32_t whole = RoundDown(length, sizeof(uint64_t));
  for (uint32_t at = 0; at < whole; at += sizeof(uint64_t)) compare(at, sizeof(uint64_t));
  compare(whole, length - whole);
}

}  // namespace

void CountChanges(const SegmentPair& pair, RecordEntry* entries) {
  for (uint64_t block = 0; block < BlockCount(pair.length); ++block) {
    RecordEntry entry{};
    ForEachDifferingWord(pair, block, [&](uint32_t /*place*/, uint32_t value) {
      ++entry.changes;
      if (CodeOfValue(value) == 0) ++entry.escapes;
    });
    entries[block] = entry;
  }
}

uint32_t PlaceRecords(std::span<RecordEntry> entries, uint64_t length) {
  uint32_t size = entries.size_bytes();
  for (size_t block = 0; block < entries.size(); ++block) {
    entries[block].offset = size;
    size += 4 * RecordLayout(LengthOfBlock(length, block), entries[block]).cells;
  }
  return RoundUp(size, kSegmentAlignment);
}

void EncodeSegment(const SegmentPair& pair) {
  for (uint64_t block = 0; block < BlockCount(pair.length); ++block) {
    const RecordEntry entry = reinterpret_cast<const RecordEntry*>(pair.stored)[block];
    if (entry.changes == 0) continue;
    const RecordLayout layout(LengthOfBlock(pair.length, block), entry);
    auto* list = reinterpret_cast<uint32_t*>(pair.stored + entry.offset);
    std::fill_n(list, layout.cells, 0);
    const auto add = [list](uint32_t cell, uint32_t bits) { list[cell] |= bits; };
    uint32_t index = 0;
    uint32_t escaped = 0;
    ForEachDifferingWord(pair, block, [&](uint32_t place, uint32_t value) {
      if (layout.whole) return add(place / 2, value << place % 2 * 16);
      layout.Put(index++, escaped, place, value, add);
      if (CodeOfValue(value) == 0) ++escaped;
    });
  }
}

}  // namespace ckptd
