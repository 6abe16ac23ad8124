// The CPU's loops over the groups of a block.
#ifndef CKPTD_COMMON_CODEC_GROUP_CODER_H_
#define CKPTD_COMMON_CODEC_GROUP_CODER_H_

#include <cstddef>
#include <cstdint>

#include "common/codec/block_format.h"

namespace ckptd {

// A buffer of this size holds a block's escapes, whatever its bytes are, and what a loop touches
// beyond the last.
inline constexpr size_t kEscapeBufferBytes = kBlockBytes / 2 + kGroupElements;

// Both functions handle the sections before the tail, and return the number of escapes.
struct GroupCoder {
  uint32_t (*encode)(BlockKind kind, uint32_t base, BlockSections sections, const std::byte* raw,
                     std::byte* stored, uint8_t* escapes);
  uint32_t (*decode)(BlockKind kind, uint32_t base, BlockSections sections, const std::byte* stored,
                     const uint8_t* escapes, std::byte* raw);
};

const GroupCoder& PortableCoder();
// Null if this CPU lacks AVX2.
const GroupCoder* Avx2Coder();
const GroupCoder& FastestCoder();

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_GROUP_CODER_H_
