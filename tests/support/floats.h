// Bytes that the codec makes something of.
#ifndef CKPTD_TESTS_SUPPORT_FLOATS_H_
#define CKPTD_TESTS_SUPPORT_FLOATS_H_

#include <array>
#include <cstdint>
#include <string>

#include "common/codec/block_format.h"

namespace ckptd::test {

inline constexpr std::array kBlockKinds = {BlockKind::kBf16, BlockKind::kRaw, BlockKind::kF32,
                                           BlockKind::kZeroes, BlockKind::kWidenedBf16};

// Floats with about the spread of a model's weights, or zeroes, or noise.
std::string BytesOfKind(BlockKind kind, size_t size, uint64_t seed);
// Stretches of each kind in turn, of about two blocks each.
std::string MixedBytes(size_t size, uint64_t seed);
// As after a small step of training: about this share of the 16-bit words has changed, most of them
// by one unit.
std::string Nudged(std::string bytes, double share, uint64_t seed);

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FLOATS_H_
