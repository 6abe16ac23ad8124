// The stored forms of a block, which docs/format.md specifies. Kernels include this file too.
//
// Of a float, only the exponent compresses. Nearly all of a block's exponents are among 7 adjacent
// values, so each gets a code of 3 bits, and the few others escape to a byte of their own.
#ifndef CKPTD_COMMON_CODEC_BLOCK_FORMAT_H_
#define CKPTD_COMMON_CODEC_BLOCK_FORMAT_H_

#include <cstddef>
#include <cstdint>

#include "common/limits.h"

namespace ckptd {

// An encoded block starts with its kind and its base, and its size is a multiple of this.
inline constexpr uint32_t kBlockHeaderBytes = 16;
inline constexpr uint32_t kGroupElements = 32;
inline constexpr uint32_t kEscapeCode = 7;
inline constexpr uint32_t kMaxBase = 255 - kEscapeCode;
// The groups of every kind end at a multiple of this. The rest of the block is its tail.
inline constexpr uint32_t kBodyAlignment = 4 * kGroupElements;
// A shorter block is never encoded.
inline constexpr uint32_t kShortestEncoded = 256;

enum class BlockKind : uint8_t {
  kZeroes = 0,
  kBf16 = 1,
  kF32 = 2,
  kWidenedBf16 = 3,  // f32 whose lower halves are all 0.
  kRaw = 255,        // It has no header. Its size is its length, which that of no other kind is.
};

// A kernel writes it to host memory in one go.
struct alignas(8) BlockForm {
  uint32_t size;  // Stored bytes.
  BlockKind kind = BlockKind::kRaw;
  uint8_t base = 0;  // The exponent whose code is 0.

  bool operator==(const BlockForm&) const = default;
};

// A block in the caller's memory, and the place of its stored form in a buffer.
struct PlacedBlock {
  std::byte* bytes;
  uint32_t length;
  uint32_t offset;  // A multiple of kBlockHeaderBytes.
  BlockForm form;   // To decode, only the size is needed.
};

constexpr bool IsStoredSize(uint64_t size, uint64_t length) {
  return size == length || (size > 0 && size < length && size % kBlockHeaderBytes == 0);
}

constexpr bool HasGroups(BlockKind kind) {
  return kind == BlockKind::kBf16 || kind == BlockKind::kF32 || kind == BlockKind::kWidenedBf16;
}

// Where the sections of a block that has groups start. The lower halves follow the header.
struct BlockSections {
  constexpr BlockSections(BlockKind kind, uint32_t length)
      : body(length / kBodyAlignment * kBodyAlignment),
        group_bytes((kind == BlockKind::kBf16 ? 2 : 4) * kGroupElements),
        groups(body / group_bytes),
        fractions(kBlockHeaderBytes + (kind == BlockKind::kF32 ? body / 2 : 0)),
        codes(fractions + groups * kGroupElements),
        tail(codes + groups * 3 * kGroupElements / 8),
        escapes(tail + length - body) {}

  constexpr uint32_t SizeWith(uint32_t escaped) const {
    return static_cast<uint32_t>(RoundUp(escapes + escaped, kBlockHeaderBytes));
  }

  uint32_t body;  // Of the block itself: the bytes that are in groups.
  uint32_t group_bytes;
  uint32_t groups;
  uint32_t fractions;
  uint32_t codes;
  uint32_t tail;
  uint32_t escapes;
};

// The base is chosen from the upper halves of the 32-bit words in so many places of 16 bytes.
inline constexpr uint32_t kSamplePlaces = 64;
// If fewer of those than this have a code, the block is not read any further.
inline constexpr uint32_t kLeastCodedSamples = 4 * kSamplePlaces * 3 / 8;

// They are spread unevenly, or they could all be in the same columns of a matrix.
constexpr uint32_t SamplePlace(uint32_t index, uint32_t body) {
  const uint32_t share = index * kSamplePlaces + index * 37 % kSamplePlaces;
  return share * (body / 16) / (kSamplePlaces * kSamplePlaces) * 16;
}

constexpr uint32_t UpperExponent(uint32_t word) { return word >> 23 & 0xFF; }

// What a pass over a block has found, with its body read as 32-bit words.
struct BlockCensus {
  uint32_t coded_uppers;  // Upper halves whose exponent has a code.
  uint32_t coded_lowers;
  bool lowers_zero;
  bool all_zero;  // The tail too.
};

constexpr BlockForm SmallestForm(uint32_t length, uint32_t base, const BlockCensus& census) {
  if (census.all_zero) return {kBlockHeaderBytes, BlockKind::kZeroes};
  const auto form = [&](BlockKind kind, uint32_t coded) {
    const BlockSections sections(kind, length);
    return BlockForm{sections.SizeWith(sections.groups * kGroupElements - coded), kind,
                     static_cast<uint8_t>(base)};
  };
  const BlockForm narrow = form(BlockKind::kBf16, census.coded_uppers + census.coded_lowers);
  const BlockForm wide =
      form(census.lowers_zero ? BlockKind::kWidenedBf16 : BlockKind::kF32, census.coded_uppers);
  const BlockForm best = narrow.size < wide.size ? narrow : wide;
  // Less would not pay for the decoding.
  return best.size <= length - length / 32 ? best : BlockForm{length};
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_BLOCK_FORMAT_H_
