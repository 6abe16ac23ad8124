// XXH3-128 digests of blocks, on the CPU.
#ifndef CKPTD_COMMON_DIGEST_H_
#define CKPTD_COMMON_DIGEST_H_

#include <algorithm>
#include <bit>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace ckptd {

static_assert(std::endian::native == std::endian::little, "digests are stored as they lie");

struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  auto operator<=>(const Digest&) const = default;
  template <typename State>
  friend State AbslHashValue(State state, const Digest& digest) {
    return State::combine(std::move(state), digest.low, digest.high);
  }
};

// Stands for the digest of a stored block that cannot be decoded. It matches nothing, though a
// writer may claim it.
inline constexpr Digest kNoDigest;

Digest Hash(const void* data, size_t length);
inline Digest Hash(absl::string_view text) { return Hash(text.data(), text.size()); }

// Appends the digest of each block of the bytes.
void HashBlocks(std::span<const std::byte> bytes, std::vector<Digest>& digests);

// The key material that XXH3 mixes in, for the kernel that computes the same digests.
void CopyDefaultSecret(std::span<uint8_t, 192> secret);

// Digests as they are sent and stored.
inline absl::string_view AsBytes(std::span<const Digest> digests) {
  return {reinterpret_cast<const char*>(digests.data()), digests.size_bytes()};
}
inline std::string AsBytes(const Digest& digest) { return std::string(AsBytes({&digest, 1})); }
// Bytes that are missing count as zeroes.
inline Digest DigestFrom(absl::string_view bytes) {
  Digest digest;
  bytes.copy(reinterpret_cast<char*>(&digest), sizeof(digest));
  return digest;
}

// Whether blocks were found to be what they should be.
inline bool DigestsMatch(std::span<const Digest> found, absl::string_view expected) {
  return AsBytes(found) == expected && std::ranges::count(found, kNoDigest) == 0;
}

// What identifies a shard's content: the digest of its block digests.
inline Digest ShardDigest(std::span<const Digest> blocks) { return Hash(AsBytes(blocks)); }

}  // namespace ckptd

#endif  // CKPTD_COMMON_DIGEST_H_
