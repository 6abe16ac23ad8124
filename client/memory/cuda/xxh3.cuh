// XXH3-128 with seed 0 and the default secret, computed by one warp.
//
// A source has `Byte(at)`, `Word(at)` for the 8 bytes at any position, and `Pair(at)` for the 16 at
// a multiple of 16. None is asked for a byte beyond the input.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_XXH3_CUH_
#define CKPTD_CLIENT_MEMORY_CUDA_XXH3_CUH_

#include <cstdint>

#include "client/memory/cuda/kernel_args.h"

namespace ckptd::client::xxh3 {

inline constexpr uint64_t kSmall1 = 0x9E3779B1;
inline constexpr uint64_t kSmall2 = 0x85EBCA77;
inline constexpr uint64_t kSmall3 = 0xC2B2AE3D;
inline constexpr uint64_t kLarge1 = 0x9E3779B185EBCA87;
inline constexpr uint64_t kLarge2 = 0xC2B2AE3D27D4EB4F;
inline constexpr uint64_t kLarge3 = 0x165667B19E3779F9;
inline constexpr uint64_t kLarge4 = 0x85EBCA77C2B2AE63;
inline constexpr uint64_t kLarge5 = 0x27D4EB2F165667C5;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

// Two words of input or of state, or a digest.
struct Words {
  uint64_t low;
  uint64_t high;
};

__device__ inline uint64_t Key(const Secret& secret, uint32_t at) {
  const auto* words = reinterpret_cast<const uint64_t*>(secret.bytes) + at / 8;
  const uint32_t shift = at % 8 * 8;
  return shift == 0 ? words[0] : words[0] >> shift | words[1] << (64 - shift);
}

__device__ inline Words Keys(const Secret& secret, uint32_t at) {
  return {Key(secret, at), Key(secret, at + 8)};
}

__device__ inline uint64_t Low32(uint64_t value) { return value & 0xFFFFFFFF; }
__device__ inline uint64_t Stir(uint64_t value, int shift) { return value ^ value >> shift; }
__device__ inline uint32_t Reverse32(uint32_t value) { return __byte_perm(value, 0, 0x0123); }
__device__ inline Words Product(uint64_t a, uint64_t b) { return {a * b, __umul64hi(a, b)}; }

__device__ inline uint64_t Fold(Words data, Words key) {
  const Words product = Product(data.low ^ key.low, data.high ^ key.high);
  return product.low ^ product.high;
}

__device__ inline uint64_t Settle(uint64_t value) {
  return Stir(Stir(value, 37) * 0x165667919E3779F9, 32);
}

template <typename Source>
__device__ Words UpTo3(const Source& in, uint32_t length, const Secret& secret) {
  const uint32_t packed =
      in.Byte(length - 1) | length << 8 | in.Byte(0) << 16 | in.Byte(length / 2) << 24;
  const auto finish = [](uint64_t value, uint64_t key) {
    return Stir(Stir(Stir(value ^ Low32(Stir(key, 32)), 33) * kLarge2, 29) * kLarge3, 32);
  };
  const uint32_t reversed = Reverse32(packed);
  return {finish(packed, Key(secret, 0)), finish(reversed << 13 | reversed >> 19, Key(secret, 8))};
}

template <typename Source>
__device__ Words UpTo8(const Source& in, uint32_t length, const Secret& secret) {
  uint64_t ends = 0;
  for (uint32_t i = 0; i < 8; ++i) ends |= uint64_t{in.Byte(i < 4 ? i : length - 8 + i)} << 8 * i;
  Words mixed = Product(ends ^ Key(secret, 16) ^ Key(secret, 24), kLarge1 + 4 * length);
  mixed.high += 2 * mixed.low;
  return {Stir(Stir(mixed.low ^ mixed.high >> 3, 35) * 0x9FB21C651E98DF25, 28), Settle(mixed.high)};
}

template <typename Source>
__device__ Words UpTo16(const Source& in, uint32_t length, const Secret& secret) {
  const uint64_t tail = in.Word(length - 8);
  const Words mixed = Product(in.Word(0) ^ tail ^ Key(secret, 32) ^ Key(secret, 40), kLarge1);
  const uint64_t keyed = tail ^ Key(secret, 48) ^ Key(secret, 56);
  const uint64_t high = mixed.high + keyed + Low32(keyed) * (kSmall2 - 1);
  const uint64_t reversed = uint64_t{Reverse32(high)} << 32 | Reverse32(high >> 32);
  const Words last = Product((mixed.low + (uint64_t{length - 1} << 54)) ^ reversed, kLarge2);
  return {Settle(last.low), Settle(last.high + high * kLarge2)};
}

template <typename Source>
__device__ Words UpTo240(const Source& in, uint32_t length, const Secret& secret) {
  Words state = {length * kLarge1, 0};
  const auto absorb = [&](uint32_t first, uint32_t second, uint32_t key) {
    const Words a = {in.Word(first), in.Word(first + 8)};
    const Words b = {in.Word(second), in.Word(second + 8)};
    state = {(state.low + Fold(a, Keys(secret, key))) ^ (b.low + b.high),
             (state.high + Fold(b, Keys(secret, key + 16))) ^ (a.low + a.high)};
  };
  if (length <= 128) {  // Pairs from both ends, the innermost first.
    for (uint32_t i = (length + 31) / 32; i-- > 0;) absorb(16 * i, length - 16 * i - 16, 32 * i);
  } else {
    for (uint32_t at = 0; at + 32 <= length; at += 32) {
      absorb(at, at + 16, at < 128 ? at : at - 125);
      if (at == 96) state = {Settle(state.low), Settle(state.high)};
    }
    absorb(length - 16, length - 32, 103);
  }
  return {Settle(state.low + state.high),
          0 - Settle(state.low * kLarge1 + state.high * kLarge4 + length * kLarge2)};
}

// What 16 bytes of a stripe add to their two accumulators.
__device__ inline void Accumulate(Words& sum, Words data, Words key) {
  const uint64_t low = data.low ^ key.low;
  const uint64_t high = data.high ^ key.high;
  sum.low += data.high + Low32(low) * (low >> 32);
  sum.high += data.low + Low32(high) * (high >> 32);
}

// The sum over the lanes whose numbers differ only in the bits from `first` up to `end`.
__device__ inline Words SumLanes(Words value, unsigned first, unsigned end) {
  for (unsigned bit = first; bit < end; bit *= 2) {
    value.low += __shfl_xor_sync(kWholeWarp, value.low, bit);
    value.high += __shfl_xor_sync(kWholeWarp, value.high, bit);
  }
  return value;
}

// Long input comes in rounds of 16 stripes of 64 bytes. Within a round the stripes only add to the
// 8 accumulators, so they can go side by side: lane L takes quarter L % 4 of stripes L / 4 and
// L / 4 + 8, which makes the warp's loads contiguous. Between rounds the accumulators are
// scrambled.
template <typename Source>
__device__ Words Long(const Source& in, uint32_t length, const Secret& secret) {
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t quarter = lane % 4 * 16;
  const Words near_key = Keys(secret, lane / 4 * 8 + quarter);
  const Words far_key = Keys(secret, lane / 4 * 8 + quarter + 64);
  const Words scramble_key = Keys(secret, 128 + quarter);
  Words state = quarter == 0    ? Words{kSmall3, kLarge1}
                : quarter == 16 ? Words{kLarge2, kLarge3}
                : quarter == 32 ? Words{kLarge4, kSmall2}
                                : Words{kLarge5, kSmall1};

  const uint32_t rounds = (length - 1) / 1024;
  uint32_t at = lane * 16;
#pragma unroll 2
  for (uint32_t round = 0; round < rounds; ++round, at += 1024) {
    Words sum = {0, 0};
    Accumulate(sum, in.Pair(at), near_key);
    Accumulate(sum, in.Pair(at + 512), far_key);
    sum = SumLanes(sum, 4, 32);
    state = {(Stir(state.low + sum.low, 47) ^ scramble_key.low) * kSmall1,
             (Stir(state.high + sum.high, 47) ^ scramble_key.high) * kSmall1};
  }

  // The whole stripes that are left, short of the last byte; then the last 64 bytes.
  const uint32_t stripes_end = (length - 1) / 64 * 64;
  Words sum = {0, 0};
  if (at < stripes_end) Accumulate(sum, in.Pair(at), near_key);
  if (at + 512 < stripes_end) Accumulate(sum, in.Pair(at + 512), far_key);
  if (lane < 4) {
    const uint32_t last = length - 64 + quarter;
    Accumulate(sum, {in.Word(last), in.Word(last + 8)}, Keys(secret, 121 + quarter));
  }
  sum = SumLanes(sum, 4, 32);
  state = {state.low + sum.low, state.high + sum.high};

  const Words merged = SumLanes(
      {Fold(state, Keys(secret, 11 + quarter)), Fold(state, Keys(secret, 117 + quarter))}, 1, 4);
  return {Settle(merged.low + length * kLarge1), Settle(merged.high + ~(length * kLarge2))};
}

// Every lane of the warp must call this, and gets the digest. `length` is not 0.
template <typename Source>
__device__ Words Hash(const Source& in, uint32_t length, const Secret& secret) {
  if (length > 240) return Long(in, length, secret);
  if (length > 16) return UpTo240(in, length, secret);
  if (length > 8) return UpTo16(in, length, secret);
  return length > 3 ? UpTo8(in, length, secret) : UpTo3(in, length, secret);
}

}  // namespace ckptd::client::xxh3

#endif  // CKPTD_CLIENT_MEMORY_CUDA_XXH3_CUH_
