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

// A row of groups for each segment, and in it a group for each block.
struct SegmentPairs {
  static constexpr uint32_t kMax = 112;
  struct One {
    uint64_t now;
    uint64_t before;
    uint64_t entries;  // Records follow them, unless they are only counted.
    uint64_t length;
  };

  One pairs[kMax];
};

// Likewise.
struct PatchList {
  static constexpr uint32_t kMax = 30;
  struct Axis {
    uint64_t count;
    int64_t stride;
  };
  struct Place {
    uint64_t start;
    uint64_t run;
  };
  struct One {
    uint64_t stored;
    uint64_t offset;
    uint32_t size;
    uint32_t length;
    Place from;
    Place to;
    uint16_t first_axis;  // Those of `from`, and then those of `to`.
    uint16_t from_axes;
    uint16_t to_axes;
  };

  One patches[kMax];
  Axis axes[2 * kMaxDimensions];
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
