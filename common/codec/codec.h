// Measuring, encoding and decoding blocks, on the CPU.
//
// Memory that is malformed, or that changes meanwhile, gives wrong bytes for a digest to catch. It
// never makes these functions touch a byte outside their spans.
#ifndef CKPTD_COMMON_CODEC_CODEC_H_
#define CKPTD_COMMON_CODEC_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/codec/block_format.h"
#include "common/codec/group_coder.h"
#include "common/digest.h"

namespace ckptd {

// The form in which the block is to be stored.
BlockForm MeasureBlock(std::span<const std::byte> block);

// Writes `form.size` bytes.
void EncodeBlock(std::span<const std::byte> block, BlockForm form, std::byte* stored,
                 const GroupCoder& coder = FastestCoder());

// Returns whether the stored bytes are well-formed. Their size must have passed IsStoredSize.
bool DecodeBlock(std::span<const std::byte> stored, std::span<std::byte> block,
                 const GroupCoder& coder = FastestCoder());

// The digest of the `length` bytes that a stored block stands for. kNoDigest if it is malformed.
Digest HashStoredBlock(std::span<const std::byte> stored, uint32_t length);

// Appends that digest for each block of `length` bytes, which are stored one after another with
// these sizes. No sizes means that all are raw.
void HashStoredBlocks(std::span<const std::byte> stored, std::span<const uint32_t> sizes,
                      uint64_t length, std::vector<Digest>& digests);

// Whether these can be the stored sizes of the blocks of `length` bytes, within one slot.
bool AreStoredSizes(std::span<const uint32_t> sizes, uint64_t length);

}  // namespace ckptd

#endif  // CKPTD_COMMON_CODEC_CODEC_H_
