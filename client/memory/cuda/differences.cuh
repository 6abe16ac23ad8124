// Counting, encoding and applying the changes of one block, by a group of kCodecThreads threads.
//
// Records are in host memory, so each passes through shared memory in one go. As on the CPU, bytes
// that are malformed or that change give a wrong result, and no access outside their spans.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_DIFFERENCES_CUH_
#define CKPTD_CLIENT_MEMORY_CUDA_DIFFERENCES_CUH_

#include <cstdint>

#include "client/memory/cuda/codec.cuh"
#include "common/codec/difference_format.h"

namespace ckptd::client::differences {

// NOLINTBEGIN(modernize-avoid-c-arrays): shared memory cannot have a constructor.

inline constexpr uint32_t kRoundBytes = kCodecThreads * sizeof(Quad);

struct Versions {
  uint8_t* now;
  uint8_t* before;
  uint32_t length;

  // The XOR of the 16 bytes at `at`. It is 0 beyond the block's end.
  __device__ Quad Differ(uint32_t at) const {
    Quad bits{};
    const bool aligned =
        (reinterpret_cast<uint64_t>(now) | reinterpret_cast<uint64_t>(before)) % 16 == 0;
    if (aligned && at + 16 <= length) {
      const Quad a = codec::Bytes<true>{now}.Load(at);
      const Quad b = codec::Bytes<true>{before}.Load(at);
      return {a[0] ^ b[0], a[1] ^ b[1], a[2] ^ b[2], a[3] ^ b[3]};
    }
#pragma unroll
    for (uint32_t byte = 0; byte < 16; ++byte) {
      if (at + byte < length)
        bits[byte / 4] |= (now[at + byte] ^ before[at + byte]) << byte % 4 * 8;
    }
    return bits;
  }
};

// Calls `visit(word, value)` for each of the eight words that is not 0.
template <typename Visit>
__device__ void ForEachWord(const Quad& bits, const Visit& visit) {
  if ((bits[0] | bits[1] | bits[2] | bits[3]) == 0) return;
#pragma unroll
  for (uint32_t word = 0; word < 8; ++word) {
    if (const uint32_t value = bits[word / 2] >> word % 2 * 16 & 0xFFFF) visit(word, value);
  }
}

// A tally has the changes in its lower half, and the escapes in its upper.
__device__ inline uint32_t TallyOf(uint32_t value) { return CodeOfValue(value) == 0 ? 0x10001 : 1; }

__device__ inline uint32_t TallyOf(const Quad& bits) {
  uint32_t tally = 0;
  ForEachWord(bits, [&](uint32_t /*word*/, uint32_t value) { tally += TallyOf(value); });
  return tally;
}

__device__ inline RecordEntry Count(const Versions& block) {
  uint32_t tally = 0;
#pragma unroll 4
  for (uint32_t at = threadIdx.x * 16; at < block.length; at += kRoundBytes)
    tally += TallyOf(block.Differ(at));
  uint32_t total = 0;
  codec::CountBefore(tally, 0, total);
  return {0, static_cast<uint16_t>(total), static_cast<uint16_t>(total >> 16)};
}

// Once, since all threads must take the same way.
__device__ inline RecordEntry ReadEntry(const uint8_t* segment, uint32_t block) {
  __shared__ RecordEntry entry;
  if (threadIdx.x == 0) entry = reinterpret_cast<const RecordEntry*>(segment)[block];
  __syncthreads();
  return entry;
}

__device__ inline void Encode(const Versions& block, const RecordLayout& layout, uint32_t* record) {
  if (layout.whole) {
    for (uint32_t at = threadIdx.x * 16; at < block.length; at += kRoundBytes) {
      const Quad bits = block.Differ(at);
#pragma unroll
      for (uint32_t cell = 0; cell < 4; ++cell) {
        if (at / 4 + cell < layout.cells) record[at / 4 + cell] = bits[cell];
      }
    }
    return;
  }
  __shared__ uint32_t list[kMaxListBytes / 4];
  for (uint32_t cell = threadIdx.x; cell < layout.cells; cell += kCodecThreads) list[cell] = 0;
  const auto add = [&](uint32_t cell, uint32_t bits) { atomicOr(&list[cell], bits); };
  uint32_t total = 0;
  for (uint32_t round = 0; round * kRoundBytes < block.length; ++round) {
    const uint32_t at = round * kRoundBytes + threadIdx.x * 16;
    const Quad bits = block.Differ(at);
    uint32_t before = codec::CountBefore(TallyOf(bits), round, total);
    ForEachWord(bits, [&](uint32_t word, uint32_t value) {
      layout.Put(before & 0xFFFF, before >> 16, at / 2 + word, value, add);
      before += TallyOf(value);
    });
  }
  __syncthreads();
  for (uint32_t cell = threadIdx.x; cell < layout.cells; cell += kCodecThreads)
    record[cell] = list[cell];
}

// Calls `change(place, value)` for the record's words. A place may lie beyond the block.
template <typename Change>
__device__ void ForEachChange(const RecordLayout& layout, const uint32_t* record,
                              const Change& change) {
  if (layout.whole) {
    for (uint32_t cell = threadIdx.x; cell < layout.cells; cell += kCodecThreads) {
      const uint32_t two = record[cell];
      change(2 * cell, two & 0xFFFF);
      change(2 * cell + 1, two >> 16);
    }
    return;
  }
  __shared__ uint32_t list[kMaxListBytes / 4];
  for (uint32_t cell = threadIdx.x; cell < layout.cells; cell += kCodecThreads)
    list[cell] = record[cell];
  __syncthreads();
  // Each thread takes a byte of the marks at a time.
  uint32_t changes = 0;
  uint32_t escapes = 0;
  for (uint32_t first = 0; first < 4 * layout.first_field; first += kCodecThreads) {
    const uint32_t byte = first + threadIdx.x;
    uint32_t marks = byte < 4 * layout.first_field ? list[byte / 4] >> byte % 4 * 8 & 0xFF : 0;
    uint32_t index = codec::CountBefore(__popc(marks), 0, changes);
    const uint32_t end = min(index + __popc(marks), layout.changes);
    uint32_t escaped = 0;
    for (uint32_t at = index; at < end; ++at)
      escaped += RecordLayout::Escapes(layout.Field(list, at)) ? 1 : 0;
    escaped = codec::CountBefore(escaped, 1, escapes);
    for (; index < end; ++index, marks &= marks - 1) {
      const uint32_t field = layout.Field(list, index);
      change(layout.Place(8 * byte + __ffs(static_cast<int>(marks)) - 1, index, field),
             layout.Value(list, field, escaped));
      escaped += RecordLayout::Escapes(field) ? 1 : 0;
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace ckptd::client::differences

#endif  // CKPTD_CLIENT_MEMORY_CUDA_DIFFERENCES_CUH_
