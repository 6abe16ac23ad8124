#include "tests/support/floats.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "common/random_words.h"
#include "tests/support/checks.h"

namespace ckptd::test {

std::string BytesOfKind(BlockKind kind, size_t size, uint64_t seed) {
  if (kind == BlockKind::kRaw) return RandomBytes(size, seed);
  std::string bytes(size + sizeof(float), '\0');
  const size_t width = kind == BlockKind::kBf16 ? 2 : 4;
  char* const start = bytes.data();
  for (size_t at = 0; at < size && kind != BlockKind::kZeroes; at += width) {
    const uint64_t word = RandomWord(seed, at);
    const auto difference = static_cast<int64_t>(word >> 32) - static_cast<uint32_t>(word);
    auto bits = std::bit_cast<uint32_t>(static_cast<float>(difference) * 1e-11F);
    if (kind == BlockKind::kBf16) bits >>= 16;
    if (kind == BlockKind::kWidenedBf16) bits &= 0xFFFF0000;
    std::memcpy(start + at, &bits, sizeof(bits));
  }
  bytes.resize(size);
  return bytes;
}

std::string MixedBytes(size_t size, uint64_t seed) {
  std::string bytes;
  for (size_t turn = 0; bytes.size() < size; ++turn) {
    bytes += BytesOfKind(kBlockKinds[turn % kBlockKinds.size()],
                         std::min<size_t>(size - bytes.size(), 140'000), seed << 20 | turn);
  }
  return bytes;
}

std::string Nudged(std::string bytes, double share, uint64_t seed) {
  if (share == 0) return bytes;
  std::mt19937_64 random(seed);
  std::geometric_distribution<size_t> gap(share);
  for (size_t at = 2 * gap(random); at + 2 <= bytes.size(); at += 2 + 2 * gap(random)) {
    uint16_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof(word));
    word += random() % 32 == 0 ? random() : random() % 2 * 2 - 1;
    std::memcpy(&bytes[at], &word, sizeof(word));
  }
  return bytes;
}

}  // namespace ckptd::test
