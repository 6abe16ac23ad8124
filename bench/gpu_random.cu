#include <cuda_runtime_api.h>

#include <cstdint>

#include "bench/gpu_random.h"
#include "common/random_words.h"

namespace ckptd::bench {
namespace {

constexpr uint64_t kGroups = 4096;
constexpr uint64_t kThreads = 256;

__global__ void Fill(uint64_t* words, uint64_t count, uint64_t seed) {
  for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kGroups * kThreads) {
    words[i] = RandomWord(seed, i);
  }
}

__global__ void Compare(const uint64_t* words, uint64_t count, uint64_t seed, unsigned* wrong) {
  for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kGroups * kThreads) {
    if (words[i] != RandomWord(seed, i)) *wrong = 1;
  }
}

}  // namespace

void FillRandom(uint64_t* words, uint64_t count, uint64_t seed) {
  Fill<<<kGroups, kThreads>>>(words, count, seed);
}

void FlagWrong(const uint64_t* words, uint64_t count, uint64_t seed, unsigned* wrong) {
  Compare<<<kGroups, kThreads>>>(words, count, seed, wrong);
}

}  // namespace ckptd::bench
