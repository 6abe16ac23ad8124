// A group is one vector of exponents and one of fractions.

#include "common/codec/group_coder.h"

#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "common/codec/group.h"

// NOLINTBEGIN(portability-simd-intrinsics): PortableCoder is for other CPUs.
#define CKPTD_AVX2 __attribute__((target("avx2,bmi,popcnt")))

namespace ckptd {
namespace {

// Packing and unpacking work within the halves of a vector. This puts its quarters back in order.
CKPTD_AVX2 inline __m256i SwapMiddle(__m256i vector) {
  return _mm256_permute4x64_epi64(vector, 0xD8);
}

CKPTD_AVX2 inline __m256i LoadVector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

CKPTD_AVX2 inline void StoreVector(void* to, __m256i vector) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), vector);
}

// The upper 16 bits of the 16 elements from this one on. It stores the lower ones, if any are kept.
template <BlockKind Kind>
CKPTD_AVX2 inline __m256i TakeUppers(const std::byte* raw, size_t element, std::byte* stored) {
  if constexpr (Kind == BlockKind::kBf16) return LoadVector(raw + 2 * element);
  const __m256i a = LoadVector(raw + 4 * element);
  const __m256i b = LoadVector(raw + 4 * element + 32);
  if constexpr (Kind == BlockKind::kF32) {
    const __m256i mask = _mm256_set1_epi32(0xFFFF);
    StoreVector(stored + kBlockHeaderBytes + 2 * element,
                SwapMiddle(_mm256_packus_epi32(a & mask, b & mask)));
  }
  return SwapMiddle(_mm256_packus_epi32(_mm256_srli_epi32(a, 16), _mm256_srli_epi32(b, 16)));
}

template <BlockKind Kind>
CKPTD_AVX2 inline void PutUppers(__m256i uppers, const std::byte* stored, size_t element,
                                 std::byte* raw) {
  if constexpr (Kind == BlockKind::kBf16) return StoreVector(raw + 2 * element, uppers);
  const __m256i lowers = Kind == BlockKind::kF32
                             ? SwapMiddle(LoadVector(stored + kBlockHeaderBytes + 2 * element))
                             : _mm256_setzero_si256();
  uppers = SwapMiddle(uppers);
  StoreVector(raw + 4 * element, _mm256_unpacklo_epi16(lowers, uppers));
  StoreVector(raw + 4 * element + 32, _mm256_unpackhi_epi16(lowers, uppers));
}

// The byte that starts at this bit of each of 32 elements.
template <int Bit>
CKPTD_AVX2 inline __m256i BytesAt(__m256i a, __m256i b) {
  const __m256i mask = _mm256_set1_epi16(0xFF);
  return SwapMiddle(
      _mm256_packus_epi16(_mm256_srli_epi16(a, Bit) & mask, _mm256_srli_epi16(b, Bit) & mask));
}

template <BlockKind Kind>
CKPTD_AVX2 uint32_t EncodeVectors(uint32_t base, const BlockSections sections, const std::byte* raw,
                                  std::byte* stored, uint8_t* escapes) {
  const __m256i bases = _mm256_set1_epi8(static_cast<char>(base));
  const __m256i signs = _mm256_set1_epi32(static_cast<int>(kTopBits));
  uint32_t count = 0;
  std::array<uint8_t, kGroupElements + 1> exponents{};  // The last is read when none escapes.
  for (size_t group = 0; group < sections.groups; ++group) {
    const size_t element = group * kGroupElements;
    const __m256i a = TakeUppers<Kind>(raw, element, stored);
    const __m256i b = TakeUppers<Kind>(raw, element + 16, stored);
    StoreVector(stored + sections.fractions + element,
                (BytesAt<0>(a, b) & ~signs) | (BytesAt<8>(a, b) & signs));
    const __m256i found = BytesAt<7>(a, b);
    StoreVector(exponents.data(), found);
    const __m256i codes =
        _mm256_min_epu8(_mm256_sub_epi8(found, bases), _mm256_set1_epi8(kEscapeCode));
    const CodePlanes planes = {
        static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_slli_epi16(codes, 7))),
        static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_slli_epi16(codes, 6))),
        static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_slli_epi16(codes, 5)))};
    std::byte* const to = stored + sections.codes + group * sizeof(planes);
    for (size_t bit = 0; bit < planes.size(); ++bit) std::memcpy(to + 4 * bit, &planes[bit], 4);

    uint32_t left = EscapesOf(planes);
    uint8_t* next = escapes + count;
    count += _mm_popcnt_u32(left);
    do {  // Few groups have more than three, so this branch is seldom mispredicted.
#pragma GCC unroll 3
      for (int turn = 0; turn < 3; ++turn, left = _blsr_u32(left))
        *next++ = exponents[_tzcnt_u32(left)];
    } while (left != 0);
  }
  return count;
}

// Byte I is all ones if bit I of the four bytes there is set.
CKPTD_AVX2 inline __m256i ExpandPlane(const std::byte* plane) {
  int32_t bits = 0;
  std::memcpy(&bits, plane, sizeof(bits));
  constexpr int64_t kOnes = 0x0101010101010101;
  const __m256i which_byte = _mm256_setr_epi64x(0, kOnes, 2 * kOnes, 3 * kOnes);
  const __m256i which_bit = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  return _mm256_cmpeq_epi8(_mm256_shuffle_epi8(_mm256_set1_epi32(bits), which_byte) & which_bit,
                           which_bit);
}

// Gives each byte that is all ones in `escaped` the next of the escapes, and counts them.
CKPTD_AVX2 inline __m256i SpreadEscapes(__m256i escaped, const uint8_t* escapes, uint32_t& count) {
  __m256i before = _mm256_slli_si256(_mm256_abs_epi8(escaped), 1);
  before = _mm256_add_epi8(before, _mm256_slli_si256(before, 1));
  before = _mm256_add_epi8(before, _mm256_slli_si256(before, 2));
  before = _mm256_add_epi8(before, _mm256_slli_si256(before, 4));
  before = _mm256_add_epi8(before, _mm256_slli_si256(before, 8));
  const auto bits = static_cast<uint32_t>(_mm256_movemask_epi8(escaped));
  const uint8_t* first = escapes + count;
  count += _mm_popcnt_u32(bits);
  return _mm256_shuffle_epi8(
      _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(first + _mm_popcnt_u32(bits & 0xFFFF)),
                          reinterpret_cast<const __m128i*>(first)),
      before);
}

// From an exponent in the upper byte of each element, and its fraction in the lower.
CKPTD_AVX2 inline __m256i AsFloats(__m256i both) {
  return (_mm256_srli_epi16(both, 1) & _mm256_set1_epi16(0x7F80)) |
         (both & _mm256_set1_epi16(0x7F)) | _mm256_slli_epi16(_mm256_srli_epi16(both, 7), 15);
}

template <BlockKind Kind>
CKPTD_AVX2 uint32_t DecodeVectors(uint32_t base, const BlockSections sections,
                                  const std::byte* stored, const uint8_t* escapes, std::byte* raw) {
  const __m256i bases = _mm256_set1_epi8(static_cast<char>(base));
  uint32_t count = 0;
  for (size_t group = 0; group < sections.groups; ++group) {
    const size_t element = group * kGroupElements;
    const std::byte* planes = stored + sections.codes + group * sizeof(CodePlanes);
    const __m256i ones = ExpandPlane(planes);
    const __m256i twos = ExpandPlane(planes + 4);
    const __m256i fours = ExpandPlane(planes + 8);
    const __m256i codes =
        (ones & _mm256_set1_epi8(1)) | (twos & _mm256_set1_epi8(2)) | (fours & _mm256_set1_epi8(4));
    const __m256i escaped = ones & twos & fours;
    const __m256i exponents = SwapMiddle(_mm256_blendv_epi8(
        _mm256_add_epi8(codes, bases), SpreadEscapes(escaped, escapes, count), escaped));
    const __m256i fractions = SwapMiddle(LoadVector(stored + sections.fractions + element));
    PutUppers<Kind>(AsFloats(_mm256_unpacklo_epi8(fractions, exponents)), stored, element, raw);
    PutUppers<Kind>(AsFloats(_mm256_unpackhi_epi8(fractions, exponents)), stored, element + 16,
                    raw);
  }
  return count;
}

}  // namespace

const GroupCoder* Avx2Coder() {
  static constexpr GroupCoder kCoder = {
      [](BlockKind kind, auto... rest) {
        return WithKind(kind, [&]<BlockKind Kind>() { return EncodeVectors<Kind>(rest...); });
      },
      [](BlockKind kind, auto... rest) {
        return WithKind(kind, [&]<BlockKind Kind>() { return DecodeVectors<Kind>(rest...); });
      }};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") ? &kCoder : nullptr;
}

}  // namespace ckptd
// NOLINTEND(portability-simd-intrinsics)

#else

const ckptd::GroupCoder* ckptd::Avx2Coder() { return nullptr; }

#endif
