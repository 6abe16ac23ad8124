// Making and reading the segments of a difference, on the CPU.
//
// Bytes that are malformed, or that change meanwhile, give a wrong result for a digest to catch.
// They never make these functions touch a byte outside their spans.
#ifndef CKPTD_COMMON_CODEC_DIFFERENCES_H_
#define CKPTD_COMMON_CODEC_DIFFERENCES_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "common/codec/difference_format.h"

namespace ckptd {

// Writes an entry for each block, without its offset.
void CountChanges(const SegmentPair& pair, RecordEntry* entries);
// Gives the entries of a segment of `length` bytes their offsets, and returns its stored size.
uint32_t PlaceRecords(std::span<RecordEntry> entries, uint64_t length);
void EncodeSegment(const SegmentPair& pair);

// Calls `change(position, bits)` for each of the segment's `length` bytes that differs. `stored`
// starts at a multiple of kSegmentAlignment, and has at least the entries.
template <typename Change>
void ForEachChange(std::span<const std::byte> stored, uint64_t length, const Change& change) {
  for (uint64_t start = 0; start < length; start += kBlockBytes) {
    const auto bytes = static_cast<uint32_t>(std::min(kBlockBytes, length - start));
    const RecordEntry entry =
        reinterpret_cast<const RecordEntry*>(stored.data())[start / kBlockBytes];
    const RecordLayout layout(bytes, entry);
    if (!layout.Fits(entry.offset, stored.size())) continue;
    const auto* list = reinterpret_cast<const uint32_t*>(stored.data() + entry.offset);
    const auto change_word = [&](uint64_t place, uint32_t value) {
      for (uint64_t at = 2 * place; value != 0 && at < bytes; ++at, value >>= 8)
        change(start + at, static_cast<std::byte>(value));
    };
    if (layout.whole) {
      for (uint32_t cell = 0; cell < layout.cells; ++cell) change_word(2 * cell, list[cell]);
      continue;
    }
    uint32_t index = 0;
    uint32_t escaped = 0;
    for (uint32_t cell = 0; cell < layout.first_field; ++cell) {
      for (uint32_t marks = list[cell]; marks != 0 && index < layout.changes; marks &= marks - 1) {
        const uint32_t field = layout.Field(list, index);
        change_word(layout.Place(32 * cell + std::countr_zero(marks), index++, field),
                    layout.Value(list, field, escaped));
        escaped += RecordLayout::Escapes(field) ? 1 : 0;
      }
    }
  }
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_DIFFERENCES_H_
