// Reproducible noise for benchmarks, so that restored memory can be checked without a second copy.
#ifndef CKPTD_COMMON_RANDOM_WORDS_H_
#define CKPTD_COMMON_RANDOM_WORDS_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace ckptd {

// SplitMix64. It is constexpr so that kernels can call it too.
constexpr uint64_t RandomWord(uint64_t seed, uint64_t index) {
  uint64_t word = seed + index * 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

// Of whole words.
inline void FillWithNoise(std::span<std::byte> bytes, uint64_t seed) {
  for (size_t at = 0; at + sizeof(uint64_t) <= bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = RandomWord(seed, at / sizeof(uint64_t));
    std::memcpy(&bytes[at], &word, sizeof(word));
  }
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_RANDOM_WORDS_H_
