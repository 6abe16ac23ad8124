// Encoding and decoding one group of a block, four elements at a time in 32-bit words. A GPU's
// threads run this, and so does a CPU that lacks AVX2.
//
// `Bytes` reaches memory: it has `Load(at)` and `Store(at, quad)` for 16 bytes.
#ifndef CKPTD_COMMON_CODEC_GROUP_H_
#define CKPTD_COMMON_CODEC_GROUP_H_

#include <array>
#include <cstdint>

#include "common/codec/block_format.h"

namespace ckptd {

using Quad = std::array<uint32_t, 4>;
// Bit I of plane B is bit B of the code of the group's element I.
using CodePlanes = std::array<uint32_t, 3>;
// A byte for each element of a group.
using GroupBytes = std::array<uint32_t, kGroupElements / 4>;

inline constexpr uint32_t kEachByte = 0x01010101;
inline constexpr uint32_t kTopBits = 0x80808080;

// A bit for each element whose exponent escapes.
constexpr uint32_t EscapesOf(const CodePlanes& planes) { return planes[0] & planes[1] & planes[2]; }

constexpr uint32_t LowerHalves(uint32_t a, uint32_t b) { return (a & 0xFFFF) | b << 16; }
constexpr uint32_t UpperHalves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000); }

// Bytes 0 and 2 of `a`, and then those of `b`.
constexpr uint32_t EvenBytes(uint32_t a, uint32_t b) {
  const auto join = [](uint32_t word) { return (word & 0xFF) | (word >> 8 & 0xFF00); };
  return join(a) | join(b) << 16;
}

// Bytes 0 and 1 become bytes 0 and 2.
constexpr uint32_t SpreadBytes(uint32_t word) { return (word & 0xFF) | (word << 8 & 0xFF0000); }

constexpr uint32_t CodesOf(uint32_t exponents, uint32_t base) {
  const uint32_t bases = base * kEachByte;
  const uint32_t above =
      ((exponents | kTopBits) - (bases & ~kTopBits)) ^ ((exponents ^ ~bases) & kTopBits);
  const uint32_t too_far = (((above & 0xF8F8F8F8) >> 1) + 0x7C7C7C7C) >> 7 & kEachByte;
  return (above | too_far * kEscapeCode) & kEscapeCode * kEachByte;
}

struct SplitGroup {
  CodePlanes planes{};
  GroupBytes exponents{};

  // Calls `put(exponent)` for each that escapes, in order.
  template <typename Put>
  constexpr void ForEachEscape(const Put& put) const {
    const uint32_t escapes = EscapesOf(planes);
    for (uint32_t word = 0; word < exponents.size(); ++word) {
      if ((escapes >> 4 * word & 15) == 0) continue;
      for (uint32_t byte = 0; byte < 4; ++byte) {
        if ((escapes >> (4 * word + byte) & 1) != 0) put(exponents[word] >> 8 * byte & 0xFF);
      }
    }
  }
};

// Stores the group's lower halves and fractions, and returns the rest.
template <BlockKind Kind, typename Raw, typename Stored>
constexpr SplitGroup Split(const Raw& raw, uint32_t group, uint32_t base,
                           const BlockSections& sections, const Stored& stored) {
  SplitGroup split;
  Quad fractions{};
  for (uint32_t eight = 0; eight < 4; ++eight) {
    const uint32_t element = group * kGroupElements + 8 * eight;
    Quad uppers{};
    if constexpr (Kind == BlockKind::kBf16) {
      uppers = raw.Load(2 * element);
    } else {
      const Quad a = raw.Load(4 * element);
      const Quad b = raw.Load(4 * element + 16);
      uppers = {UpperHalves(a[0], a[1]), UpperHalves(a[2], a[3]), UpperHalves(b[0], b[1]),
                UpperHalves(b[2], b[3])};
      if constexpr (Kind == BlockKind::kF32) {
        stored.Store(kBlockHeaderBytes + 2 * element,
                     {LowerHalves(a[0], a[1]), LowerHalves(a[2], a[3]), LowerHalves(b[0], b[1]),
                      LowerHalves(b[2], b[3])});
      }
    }
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t word = 2 * eight + half;
      const uint32_t a = uppers[2 * half];
      const uint32_t b = uppers[2 * half + 1];
      fractions[word % 4] = (EvenBytes(a, b) & ~kTopBits) | (EvenBytes(a >> 8, b >> 8) & kTopBits);
      split.exponents[word] = EvenBytes(a >> 7, b >> 7);
      const uint32_t codes = CodesOf(split.exponents[word], base);
      for (uint32_t bit = 0; bit < 3; ++bit) {
        // The product moves the lowest bit of byte I to bit 24 + I.
        split.planes[bit] |= (codes >> bit & kEachByte) * 0x01020408 >> 24 << 4 * word;
      }
    }
    if (eight % 2 == 1) stored.Store(sections.fractions + element - 8, fractions);
  }
  return split;
}

// `take()` gives the next exponent that escapes.
template <typename Take>
constexpr GroupBytes ExponentsOf(const CodePlanes& planes, uint32_t base, const Take& take) {
  GroupBytes exponents{};
  const uint32_t escapes = EscapesOf(planes);
  for (uint32_t word = 0; word < exponents.size(); ++word) {
    uint32_t four = base * kEachByte;
    for (uint32_t bit = 0; bit < 3; ++bit) {
      // The product moves bit I to the lowest bit of byte I.
      four += ((planes[bit] >> 4 * word & 15) * 0x00204081 & kEachByte) << bit;
    }
    if ((escapes >> 4 * word & 15) != 0) {
      for (uint32_t byte = 0; byte < 4; ++byte) {
        if ((escapes >> (4 * word + byte) & 1) != 0)
          four = (four & ~(0xFFU << 8 * byte)) | take() << 8 * byte;
      }
    }
    exponents[word] = four;
  }
  return exponents;
}

template <BlockKind Kind, typename Stored, typename Raw>
constexpr void Join(const Stored& stored, const BlockSections& sections, uint32_t group,
                    const GroupBytes& exponents, const Raw& raw) {
  Quad fractions{};
  for (uint32_t eight = 0; eight < 4; ++eight) {
    const uint32_t element = group * kGroupElements + 8 * eight;
    if (eight % 2 == 0) fractions = stored.Load(sections.fractions + element);
    Quad uppers{};
    for (uint32_t pair = 0; pair < 4; ++pair) {
      const uint32_t word = 2 * eight + pair / 2;
      const uint32_t fraction = SpreadBytes(fractions[word % 4] >> pair % 2 * 16);
      uppers[pair] = (fraction & 0x007F007F) | (fraction & 0x00800080) << 8 |
                     SpreadBytes(exponents[word] >> pair % 2 * 16) << 7;
    }
    if constexpr (Kind == BlockKind::kBf16) {
      raw.Store(2 * element, uppers);
    } else {
      const Quad lowers =
          Kind == BlockKind::kF32 ? stored.Load(kBlockHeaderBytes + 2 * element) : Quad{};
      for (uint32_t half = 0; half < 2; ++half) {
        const uint32_t a = 2 * half;
        raw.Store(
            4 * element + 16 * half,
            {LowerHalves(lowers[a], uppers[a]), UpperHalves(lowers[a], uppers[a]),
             LowerHalves(lowers[a + 1], uppers[a + 1]), UpperHalves(lowers[a + 1], uppers[a + 1])});
      }
    }
  }
}

// Returns `call.operator()<kind>()`, for a kind that has groups.
template <typename Call>
constexpr auto WithKind(BlockKind kind, const Call& call) {
  if (kind == BlockKind::kBf16) return call.template operator()<BlockKind::kBf16>();
  if (kind == BlockKind::kF32) return call.template operator()<BlockKind::kF32>();
  return call.template operator()<BlockKind::kWidenedBf16>();
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_GROUP_H_
