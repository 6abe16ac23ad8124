// The stored form of a difference, which docs/format.md specifies. Kernels include this file too.
//
// A difference is the XOR of two versions of a shard, read as words of 16 bits. A block's record
// lists the words that are not 0: their places in an Elias-Fano code, and their values in 4 bits,
// since most floats have moved by one unit.
#ifndef CKPTD_COMMON_CODEC_DIFFERENCE_FORMAT_H_
#define CKPTD_COMMON_CODEC_DIFFERENCE_FORMAT_H_

#include <cstddef>
#include <cstdint>

#include "common/limits.h"

namespace ckptd {

// So much of a shard is a segment. Its stored form is an entry for each block, and their records.
inline constexpr uint64_t kSegmentBytes = 256 * kBlockBytes;
inline constexpr uint32_t kSegmentAlignment = 16;
// A list fits a kernel's shared memory.
inline constexpr uint32_t kMaxListBytes = 32 * kKiB;
inline constexpr uint32_t kValueCodeBits = 4;

struct alignas(8) RecordEntry {
  uint32_t offset;   // Of the record, in the segment.
  uint16_t changes;  // Words that are not 0.
  uint16_t escapes;  // Of those, the ones that have no code.
};

inline constexpr uint64_t kMaxStoredSegmentBytes =
    kSegmentBytes + BlockCount(kSegmentBytes) * sizeof(RecordEntry);

constexpr uint64_t SegmentCount(uint64_t bytes) {
  return RoundUp(bytes, kSegmentBytes) / kSegmentBytes;
}

// 0 is the escape, and the last four are the carries of an addition of 1.
constexpr uint32_t ValueOfCode(uint32_t code) { return code < 12 ? code : (1U << (code - 8)) - 1; }
constexpr uint32_t CodeOfValue(uint32_t value) {
  if (value < 12) return value;
  for (uint32_t code = 12; code < 16; ++code) {
    if (ValueOfCode(code) == value) return code;
  }
  return 0;
}

// Where the sections of a record start, in cells of 32 bits. The marks come first.
struct RecordLayout {
  constexpr RecordLayout(uint32_t length, RecordEntry entry)
      : words((length + 1) / 2), changes(entry.changes), escapes(entry.escapes) {
    if (changes == 0) return;
    while (changes << (low_bits + 1) <= words) ++low_bits;
    first_field = (changes + ((words - 1) >> low_bits) + 31) / 32;
    first_escape = first_field + (changes * field_bits() + 31) / 32;
    cells = first_escape + (escapes + 1) / 2;
    whole = cells > kMaxListBytes / 4 || cells >= (words + 1) / 2;
    if (whole) cells = (words + 1) / 2;
  }

  constexpr uint32_t field_bits() const { return low_bits + kValueCodeBits; }
  // Whether a record at this offset lies within a segment of that size.
  constexpr bool Fits(uint32_t offset, uint64_t segment_size) const {
    return offset % 4 == 0 && offset + uint64_t{4} * cells <= segment_size;
  }

  // Records the change `index`, after `escaped` escapes, by calls of `add(cell, bits)`.
  template <typename Add>
  constexpr void Put(uint32_t index, uint32_t escaped, uint32_t place, uint32_t value,
                     const Add& add) const {
    if (index >= changes) return;
    const uint32_t mark = index + (place >> low_bits);
    add(mark / 32, 1U << mark % 32);
    const uint32_t code = CodeOfValue(value);
    const uint32_t field = (place & ((1U << low_bits) - 1)) << kValueCodeBits | code;
    const uint32_t bit = index * field_bits();
    add(first_field + bit / 32, field << bit % 32);
    if (bit % 32 + field_bits() > 32) add(first_field + bit / 32 + 1, field >> (32 - bit % 32));
    if (code == 0 && escaped < escapes) add(first_escape + escaped / 2, value << escaped % 2 * 16);
  }

  // These read a list. The index must be below `changes`.
  constexpr uint32_t Field(const uint32_t* list, uint32_t index) const {
    const uint32_t bit = index * field_bits();
    uint32_t field = list[first_field + bit / 32] >> bit % 32;
    if (bit % 32 + field_bits() > 32) field |= list[first_field + bit / 32 + 1] << (32 - bit % 32);
    return field & ((1U << field_bits()) - 1);
  }
  static constexpr bool Escapes(uint32_t field) { return field % (1U << kValueCodeBits) == 0; }
  constexpr uint32_t Place(uint32_t mark, uint32_t index, uint32_t field) const {
    return (mark - index) << low_bits | field >> kValueCodeBits;
  }
  constexpr uint32_t Value(const uint32_t* list, uint32_t field, uint32_t escaped) const {
    if (!Escapes(field)) return ValueOfCode(field % (1U << kValueCodeBits));
    return escaped < escapes ? list[first_escape + escaped / 2] >> escaped % 2 * 16 & 0xFFFF : 0;
  }

  uint32_t words;
  uint32_t changes;
  uint32_t escapes;
  uint32_t low_bits = 0;
  uint32_t first_field = 0;
  uint32_t first_escape = 0;
  uint32_t cells = 0;
  bool whole = false;  // A list would not be smaller, so it has every word.
};

// Two versions of a segment.
struct SegmentPair {
  const std::byte* now;
  const std::byte* before;
  uint64_t length;
  std::byte* stored = nullptr;  // To encode: it has its entries, and room for its records.
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_DIFFERENCE_FORMAT_H_
