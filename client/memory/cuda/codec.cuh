// Measuring, encoding and decoding one block, by a group of kCodecThreads threads. Each thread
// takes one of the block's groups at a time.
//
// As on the CPU, bytes that are malformed or that change give a wrong result, and no access outside
// the block and its stored size.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_CODEC_CUH_
#define CKPTD_CLIENT_MEMORY_CUDA_CODEC_CUH_

#include <cstdint>

#include "client/memory/cuda/kernel_args.h"
#include "common/codec/block_format.h"
#include "common/codec/group.h"

namespace ckptd::client::codec {

// NOLINTBEGIN(modernize-avoid-c-arrays): shared memory cannot have a constructor.

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr unsigned kWarps = kCodecThreads / 32;

// `Aligned` says that they start on a multiple of 16.
template <bool Aligned>
struct Bytes {
  uint8_t* start;

  __device__ uint32_t Word(uint32_t at) const {
    if (Aligned) return *reinterpret_cast<const uint32_t*>(start + at);
    return start[at] | start[at + 1] << 8 | start[at + 2] << 16 | start[at + 3] << 24;
  }

  __device__ Quad Load(uint32_t at) const {
    if (!Aligned) return {Word(at), Word(at + 4), Word(at + 8), Word(at + 12)};
    const uint4 quad = *reinterpret_cast<const uint4*>(start + at);
    return {quad.x, quad.y, quad.z, quad.w};
  }

  __device__ void Store(uint32_t at, const Quad& quad) const {
    if (Aligned) {
      *reinterpret_cast<uint4*>(start + at) = {quad[0], quad[1], quad[2], quad[3]};
    } else {
      for (uint32_t byte = 0; byte < 16; ++byte) start[at + byte] = quad[byte / 4] >> byte % 4 * 8;
    }
  }
};

// Every thread calls it, once for each `round`. Returns `total` and the counts of the threads
// before this one, and adds all the counts to `total`.
__device__ inline uint32_t CountBefore(uint32_t count, uint32_t round, uint32_t& total) {
  __shared__ uint32_t sums[2][kWarps];  // The other half may still be read.
  uint32_t through = count;
  for (uint32_t step = 1; step < 32; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
    if (threadIdx.x % 32 >= step) through += earlier;
  }
  if (threadIdx.x % 32 == 31) sums[round % 2][threadIdx.x / 32] = through;
  __syncthreads();
  uint32_t before = total + through - count;
  for (uint32_t warp = 0; warp < kWarps; ++warp) {
    total += sums[round % 2][warp];
    if (warp < threadIdx.x / 32) before += sums[round % 2][warp];
  }
  return before;
}

template <typename From, typename To>
__device__ void CopyBytes(const From& from, const To& to, uint32_t length) {
  const uint32_t whole = length / 16 * 16;
  for (uint32_t at = threadIdx.x * 16; at < whole; at += kCodecThreads * 16)
    to.Store(at, from.Load(at));
  if (const uint32_t at = whole + threadIdx.x; at < length) to.start[at] = from.start[at];
}

// All threads get the same form. It is the CPU's, unless the CPU took the block for noise.
template <typename Raw>
__device__ BlockForm Measure(const Raw& raw, uint32_t length) {
  static_assert(kCodecThreads == 256 && kCodecThreads == 4 * kSamplePlaces);
  if (length < kShortestEncoded) return {length};
  const uint32_t body = length / kBodyAlignment * kBodyAlignment;
  __shared__ uint32_t counts[256];
  __shared__ uint32_t best;  // The count, and below it the complement of the base.
  counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  const uint32_t sampled = raw.Word(SamplePlace(threadIdx.x / 4, body) + threadIdx.x % 4 * 4);
  atomicAdd(&counts[UpperExponent(sampled)], 1);
  __syncthreads();
  uint32_t within = 0;
  for (uint32_t code = 0; code < kEscapeCode && threadIdx.x <= kMaxBase; ++code)
    within += counts[threadIdx.x + code];
  if (within >= kLeastCodedSamples) atomicMax(&best, within << 8 | (255 - threadIdx.x));
  __syncthreads();
  if (best == 0) return {length};

  const uint32_t base = 255 - (best & 0xFF);
  const uint32_t from_base = (0x8000 - (base << 7)) * 0x10001;
  const uint32_t from_escape = from_base - (kEscapeCode << 7) * 0x10001;
  uint32_t coded = 0;  // A count in each half.
  uint32_t any = 0;
#pragma unroll 8
  for (uint32_t at = threadIdx.x * 16; at < body; at += kCodecThreads * 16) {
    for (const uint32_t word : raw.Load(at)) {
      any |= word;
      const uint32_t exponents = word & 0x7F807F80;
      coded += ((exponents + from_base) ^ (exponents + from_escape)) >> 15 & 0x10001;
    }
  }
  if (body + threadIdx.x < length) any |= raw.start[body + threadIdx.x] << 16;
  uint32_t total = 0;
  CountBefore(coded, 0, total);
  const bool lowers_zero = __syncthreads_or(static_cast<int>(any & 0xFFFF)) == 0;
  const bool all_zero = __syncthreads_or(any != 0 ? 1 : 0) == 0;
  return SmallestForm(length, base, {total >> 16, total & 0xFFFF, lowers_zero, all_zero});
}

template <BlockKind Kind, typename Raw>
__device__ void EncodeGroups(const Raw& raw, uint32_t length, BlockForm form, Bytes<true> stored) {
  const BlockSections sections(Kind, length);
  uint32_t end = sections.escapes;
  for (uint32_t round = 0; round * kCodecThreads < sections.groups; ++round) {
    const uint32_t group = round * kCodecThreads + threadIdx.x;
    SplitGroup split;
    if (group < sections.groups) {
      split = Split<Kind>(raw, group, form.base, sections, stored);
      reinterpret_cast<CodePlanes*>(stored.start + sections.codes)[group] = split.planes;
    }
    uint32_t at = CountBefore(__popc(EscapesOf(split.planes)), round, end);
    split.ForEachEscape([&](uint32_t exponent) {
      if (at < form.size) stored.start[at++] = exponent;
    });
  }
  if (sections.body + threadIdx.x < length)
    stored.start[sections.tail + threadIdx.x] = raw.start[sections.body + threadIdx.x];
  for (uint32_t at = end + threadIdx.x; at < form.size; at += kCodecThreads) stored.start[at] = 0;
}

template <typename Raw>
__device__ void Encode(const Raw& raw, uint32_t length, BlockForm form, Bytes<true> stored) {
  if (form.kind == BlockKind::kRaw) return CopyBytes(raw, stored, length);
  if (threadIdx.x == 0) stored.Store(0, {static_cast<uint32_t>(form.kind) | form.base << 8});
  if (form.kind == BlockKind::kBf16) EncodeGroups<BlockKind::kBf16>(raw, length, form, stored);
  if (form.kind == BlockKind::kF32) EncodeGroups<BlockKind::kF32>(raw, length, form, stored);
  if (form.kind == BlockKind::kWidenedBf16)
    EncodeGroups<BlockKind::kWidenedBf16>(raw, length, form, stored);
}

template <BlockKind Kind, typename Raw>
__device__ void DecodeGroups(Bytes<true> stored, BlockForm form, const Raw& raw, uint32_t length) {
  const BlockSections sections(Kind, length);
  if (form.size < sections.escapes) return;
  uint32_t end = sections.escapes;
  for (uint32_t round = 0; round * kCodecThreads < sections.groups; ++round) {
    const uint32_t group = round * kCodecThreads + threadIdx.x;
    CodePlanes planes{};
    if (group < sections.groups)
      planes = reinterpret_cast<const CodePlanes*>(stored.start + sections.codes)[group];
    uint32_t at = CountBefore(__popc(EscapesOf(planes)), round, end);
    const auto take = [&]() -> uint32_t { return at < form.size ? stored.start[at++] : 0; };
    if (group < sections.groups)
      Join<Kind>(stored, sections, group, ExponentsOf(planes, form.base, take), raw);
  }
  if (sections.body + threadIdx.x < length)
    raw.start[sections.body + threadIdx.x] = stored.start[sections.tail + threadIdx.x];
}

template <typename Raw>
__device__ void Decode(Bytes<true> stored, uint32_t size, const Raw& raw, uint32_t length) {
  if (size == length) return CopyBytes(stored, raw, length);
  __shared__ uint32_t header;  // Read once, since all threads must take the same way.
  if (threadIdx.x == 0) header = stored.Word(0);
  __syncthreads();
  const BlockForm form{size, static_cast<BlockKind>(header), static_cast<uint8_t>(header >> 8)};
  if (form.kind == BlockKind::kBf16) DecodeGroups<BlockKind::kBf16>(stored, form, raw, length);
  if (form.kind == BlockKind::kF32) DecodeGroups<BlockKind::kF32>(stored, form, raw, length);
  if (form.kind == BlockKind::kWidenedBf16)
    DecodeGroups<BlockKind::kWidenedBf16>(stored, form, raw, length);
  if (form.kind != BlockKind::kZeroes) return;
  const uint32_t whole = length / 16 * 16;
  for (uint32_t at = threadIdx.x * 16; at < whole; at += kCodecThreads * 16) raw.Store(at, {});
  if (whole + threadIdx.x < length) raw.start[whole + threadIdx.x] = 0;
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace ckptd::client::codec

#endif  // CKPTD_CLIENT_MEMORY_CUDA_CODEC_CUH_
