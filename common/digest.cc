#include "common/digest.h"

#define XXH_STATIC_LINKING_ONLY  // Declares XXH3_generateSecret_fromSeed.
#include <xxhash.h>
#if defined(__x86_64__)
#include <xxh_x86dispatch.h>  // Makes XXH3_128bits pick its vector code at run time.
#endif

#include <algorithm>

#include "common/limits.h"

namespace ckptd {

Digest Hash(const void* data, size_t length) {
  const XXH128_hash_t hash = XXH3_128bits(data, length);
  return {.low = hash.low64, .high = hash.high64};
}

void CopyDefaultSecret(std::span<uint8_t, 192> secret) {
  XXH3_generateSecret_fromSeed(secret.data(), 0);
}

void HashBlocks(std::span<const std::byte> bytes, std::vector<Digest>& digests) {
  for (size_t at = 0; at < bytes.size(); at += kBlockBytes) {
    digests.push_back(Hash(&bytes[at], std::min(kBlockBytes, bytes.size() - at)));
  }
}

}  // namespace ckptd
