// What the host passes to the kernels. All of it travels as launch parameters, within their 4 KiB,
// so a launch needs no GPU memory of its own.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_KERNEL_ARGS_H_
#define CKPTD_CLIENT_MEMORY_CUDA_KERNEL_ARGS_H_

#include <cstdint>

#include "common/codec/block_format.h"
#include "common/limits.h"

namespace ckptd::client {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot use std::array.

inline constexpr unsigned kThreadsPerGroup = 128;
inline constexpr unsigned kWarpsPerGroup = kThreadsPerGroup / 32;
inline constexpr unsigned kCodecThreads = 256;

// XXH3's default secret, from libxxhash.
struct alignas(8) Secret {
  uint8_t bytes[192];
};

struct DenseSpans {
  static constexpr uint32_t kMax = 112;
  struct One {
    uint64_t address;
    uint64_t length;
    uint64_t first_block;  // Within this launch.
    uint64_t copy;         // Where CopyDense puts it: a multiple of 16.
  };

  One spans[kMax];
  uint32_t count;
  uint64_t blocks;
};

struct PlacedBlocks {
  static constexpr uint32_t kMax = 160;
  PlacedBlock blocks[kMax];
};

// A Span of a Region, with the Pattern's start added to the address.
struct StridedSpan {
  uint64_t address;
  uint64_t run;
  uint64_t offset;
  uint64_t length;
  uint32_t unit;  // 1, 2, 4 or 8: divides the address, the run, the strides and the offset.
  uint32_t axes;
  uint64_t counts[kMaxDimensions];
  int64_t strides[kMaxDimensions];
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_KERNEL_ARGS_H_
