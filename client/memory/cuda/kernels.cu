// The kernels: hashing, encoding and decoding blocks, making and applying differences, and copying.
// None changes a byte outside its spans.

#include <cstdint>

#include "client/memory/cuda/codec.cuh"
#include "client/memory/cuda/differences.cuh"
#include "client/memory/cuda/kernel_args.h"
#include "client/memory/cuda/xxh3.cuh"
#include "client/memory/patch_target.h"
#include "common/limits.h"

namespace ckptd::client {
namespace {

using xxh3::Words;

template <typename T>
__device__ T& At(uint64_t address) {
  return *reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): as CUDA passes it.
}

__device__ uint64_t Load(uint64_t address, uint32_t unit) {
  if (unit == 8) return At<uint64_t>(address);
  if (unit == 4) return At<uint32_t>(address);
  return unit == 2 ? At<uint16_t>(address) : At<uint8_t>(address);
}

// Contiguous bytes. `Aligned` says that they start on a multiple of 16.
template <bool Aligned>
struct DenseSource {
  uint64_t address;
  uint32_t length;

  __device__ uint32_t Byte(uint32_t at) const { return At<uint8_t>(address + at); }

  __device__ uint64_t Word(uint32_t at) const {
    uint64_t word = 0;
    for (uint32_t i = 0; i < 8; ++i) word |= uint64_t{Byte(at + i)} << 8 * i;
    return word;
  }

  __device__ Words Pair(uint32_t at) const {
    if (Aligned) {
      const ulonglong2 pair = __ldcs(&At<ulonglong2>(address + at));
      return {pair.x, pair.y};
    }
    // From the three aligned words around it, where those lie within the block.
    if (at == 0 || at + 24 > length) return {Word(at), Word(at + 8)};
    const uint32_t shift = address % 8 * 8;
    const uint64_t* words = &At<uint64_t>(address + at - address % 8);
    if (shift == 0) return {words[0], words[1]};
    return {words[0] >> shift | words[1] << (64 - shift),
            words[1] >> shift | words[2] << (64 - shift)};
  }
};

__device__ uint64_t AddressOf(const StridedSpan& span, uint64_t at) {
  uint64_t index = (span.offset + at) / span.run;
  uint64_t address = span.address + (span.offset + at - index * span.run);
  for (uint32_t axis = 0; axis < span.axes; ++axis) {
    const uint64_t outer = axis + 1 < span.axes ? index / span.counts[axis] : 0;
    address += (index - outer * span.counts[axis]) * span.strides[axis];
    index = outer;
  }
  return address;
}

struct StridedSource {
  const StridedSpan& span;
  uint64_t start;

  __device__ uint32_t Byte(uint32_t at) const { return At<uint8_t>(AddressOf(span, start + at)); }

  __device__ __noinline__ uint64_t Word(uint32_t at) const {
    const uint32_t unit = at % span.unit == 0 ? span.unit : 1;
    uint64_t word = 0;
    for (uint32_t i = 0; i < 8; i += unit) {
      word |= Load(AddressOf(span, start + at + i), unit) << 8 * i;
    }
    return word;
  }

  __device__ Words Pair(uint32_t at) const { return {Word(at), Word(at + 8)}; }
};

__device__ uint64_t BlockOfWarp() {
  return uint64_t{blockIdx.x} * kWarpsPerGroup + threadIdx.x / 32;
}

__device__ const DenseSpans::One& SpanOf(const DenseSpans& all, uint64_t block) {
  constexpr uint32_t kFirstStep = 64;
  static_assert(DenseSpans::kMax <= 2 * kFirstStep);
  uint32_t index = 0;
  for (uint32_t step = kFirstStep; step > 0; step /= 2) {
    if (index + step < all.count && all.spans[index + step].first_block <= block) index += step;
  }
  return all.spans[index];
}

__device__ uint32_t BlockLength(uint64_t left) { return left < kBlockBytes ? left : kBlockBytes; }

__device__ void Store(Words digest, ulonglong2& to) {
  if (threadIdx.x % 32 == 0) to = {digest.low, digest.high};
}

template <typename T>
__device__ void Copy(uint64_t strided, uint64_t dense, bool gather) {
  At<T>(gather ? dense : strided) = At<T>(gather ? strided : dense);
}

// Returns `use(bytes)`, with the quickest way to reach those at this address.
template <typename Use>
__device__ auto WithBytes(uint8_t* start, const Use& use) {
  return reinterpret_cast<uint64_t>(start) % 16 == 0 ? use(codec::Bytes<true>{start})
                                                     : use(codec::Bytes<false>{start});
}

// Of this group's block. Its length is 0 if the segment has no such block.
__device__ differences::Versions VersionsOf(const SegmentPairs::One& pair) {
  const uint64_t start = blockIdx.x * kBlockBytes;
  return {&At<uint8_t>(pair.now + start), &At<uint8_t>(pair.before + start),
          start < pair.length ? BlockLength(pair.length - start) : 0};
}

// Another group may have another difference of the same block.
__device__ void Flip(uint64_t address, uint32_t bits) {
  if (address != 0 && bits != 0)
    atomicXor(&At<uint32_t>(address - address % 4), bits << address % 4 * 8);
}

}  // namespace

// A warp for each block.
extern "C" __global__ void __launch_bounds__(kThreadsPerGroup)
    HashDense(const __grid_constant__ DenseSpans all, const __grid_constant__ Secret secret,
              ulonglong2* digests) {
  const uint64_t block = BlockOfWarp();
  if (block >= all.blocks) return;
  const DenseSpans::One& span = SpanOf(all, block);
  const uint64_t start = (block - span.first_block) * kBlockBytes;
  const uint64_t address = span.address + start;
  const uint32_t length = BlockLength(span.length - start);
  Store(address % 16 == 0 ? xxh3::Hash(DenseSource<true>{address, length}, length, secret)
                          : xxh3::Hash(DenseSource<false>{address, length}, length, secret),
        digests[block]);
}

extern "C" __global__ void __launch_bounds__(kThreadsPerGroup)
    HashStrided(const __grid_constant__ StridedSpan span, const __grid_constant__ Secret secret,
                ulonglong2* digests) {
  const uint64_t start = BlockOfWarp() * kBlockBytes;
  if (start >= span.length) return;
  Store(xxh3::Hash(StridedSource{span, start}, BlockLength(span.length - start), secret),
        digests[BlockOfWarp()]);
}

// A group of threads for each block.
extern "C" __global__ void __launch_bounds__(kThreadsPerGroup)
    CopyDense(const __grid_constant__ DenseSpans all) {
  const DenseSpans::One& span = SpanOf(all, blockIdx.x);
  const uint64_t start = (blockIdx.x - span.first_block) * kBlockBytes;
  const uint64_t from = span.address + start;
  const uint64_t to = span.copy + start;
  const uint32_t length = BlockLength(span.length - start);
  const uint32_t whole = length / 16 * 16;
  const auto copy = [&](const auto& source) {
#pragma unroll 8
    for (uint32_t at = threadIdx.x * 16; at < whole; at += kThreadsPerGroup * 16) {
      const Words pair = source.Pair(at);
      __stcs(&At<ulonglong2>(to + at), ulonglong2{pair.low, pair.high});
    }
  };
  from % 16 == 0 ? copy(DenseSource<true>{from, length}) : copy(DenseSource<false>{from, length});
  if (const uint32_t at = whole + threadIdx.x; at < length) Copy<uint8_t>(from + at, to + at, true);
}

// A thread for each unit. The unit must divide `dense` and the span's length too.
extern "C" __global__ void CopyStrided(const __grid_constant__ StridedSpan span, uint64_t dense,
                                       bool gather) {
  const uint64_t at = (uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) * span.unit;
  if (at >= span.length) return;
  const uint64_t strided = AddressOf(span, at);
  if (span.unit == 8) Copy<uint64_t>(strided, dense + at, gather);
  if (span.unit == 4) Copy<uint32_t>(strided, dense + at, gather);
  if (span.unit == 2) Copy<uint16_t>(strided, dense + at, gather);
  if (span.unit == 1) Copy<uint8_t>(strided, dense + at, gather);
}

// These three have a group of kCodecThreads for each block.
extern "C" __global__ void __launch_bounds__(kCodecThreads)
    MeasureDense(const __grid_constant__ DenseSpans all, BlockForm* forms) {
  const DenseSpans::One& span = SpanOf(all, blockIdx.x);
  const uint64_t start = (blockIdx.x - span.first_block) * kBlockBytes;
  const BlockForm form = WithBytes(&At<uint8_t>(span.address + start), [&](const auto& raw) {
    return codec::Measure(raw, BlockLength(span.length - start));
  });
  if (threadIdx.x == 0) forms[blockIdx.x] = form;
}

extern "C" __global__ void __launch_bounds__(kCodecThreads)
    EncodeBlocks(const __grid_constant__ PlacedBlocks all, uint8_t* stored) {
  const PlacedBlock& block = all.blocks[blockIdx.x];
  WithBytes(reinterpret_cast<uint8_t*>(block.bytes), [&](const auto& raw) {
    codec::Encode(raw, block.length, block.form, {stored + block.offset});
  });
}

extern "C" __global__ void __launch_bounds__(kCodecThreads)
    DecodeBlocks(const __grid_constant__ PlacedBlocks all, uint8_t* stored) {
  const PlacedBlock& block = all.blocks[blockIdx.x];
  WithBytes(reinterpret_cast<uint8_t*>(block.bytes), [&](const auto& raw) {
    codec::Decode({stored + block.offset}, block.form.size, raw, block.length);
  });
}

extern "C" __global__ void __launch_bounds__(kCodecThreads)
    CountChanges(const __grid_constant__ SegmentPairs all) {
  const SegmentPairs::One& pair = all.pairs[blockIdx.y];
  const differences::Versions block = VersionsOf(pair);
  if (block.length == 0) return;
  const RecordEntry entry = differences::Count(block);
  if (threadIdx.x == 0) (&At<RecordEntry>(pair.entries))[blockIdx.x] = entry;
}

extern "C" __global__ void __launch_bounds__(kCodecThreads)
    EncodeChanges(const __grid_constant__ SegmentPairs all) {
  const SegmentPairs::One& pair = all.pairs[blockIdx.y];
  const differences::Versions block = VersionsOf(pair);
  if (block.length == 0) return;
  const RecordEntry entry = differences::ReadEntry(&At<uint8_t>(pair.entries), blockIdx.x);
  if (entry.changes == 0) return;
  differences::Encode(block, RecordLayout(block.length, entry),
                      &At<uint32_t>(pair.entries + entry.offset));
}

extern "C" __global__ void __launch_bounds__(kCodecThreads)
    ApplyPatches(const __grid_constant__ PatchList all) {
  const PatchList::One& patch = all.patches[blockIdx.y];
  const uint64_t start = blockIdx.x * kBlockBytes;
  if (start >= patch.length) return;
  const uint32_t length = BlockLength(patch.length - start);
  const RecordEntry entry = differences::ReadEntry(&At<uint8_t>(patch.stored), blockIdx.x);
  const RecordLayout layout(length, entry);
  if (entry.changes == 0 || !layout.Fits(entry.offset, patch.size)) return;
  const PatchList::Axis* axes = &all.axes[patch.first_axis];
  const Runs<PatchList::Axis> from{patch.from.start, patch.from.run, axes, patch.from_axes};
  const Runs<PatchList::Axis> to{patch.to.start, patch.to.run, axes + patch.from_axes,
                                 patch.to_axes};
  differences::ForEachChange(
      layout, &At<uint32_t>(patch.stored + entry.offset), [&](uint64_t place, uint32_t value) {
        for (uint64_t at = 2 * place; value != 0 && at < length; ++at, value >>= 8)
          Flip(AddressInTarget(from, to, patch.offset + start + at), value & 0xFF);
      });
}

}  // namespace ckptd::client
