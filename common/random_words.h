// Reproducible noise for benchmarks, so that restored memory can be checked without a second copy.
#ifndef CKPTD_COMMON_RANDOM_WORDS_H_
#define CKPTD_COMMON_RANDOM_WORDS_H_

#include <cstdint>

namespace ckptd {

// SplitMix64. It is constexpr so that kernels can call it too.
constexpr uint64_t RandomWord(uint64_t seed, uint64_t index) {
  uint64_t word = seed + index * 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_RANDOM_WORDS_H_
