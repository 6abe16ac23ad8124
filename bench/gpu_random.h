// Random GPU memory that can be checked without a second copy, and without the product's hash.
#ifndef CKPTD_BENCH_GPU_RANDOM_H_
#define CKPTD_BENCH_GPU_RANDOM_H_

#include <cstdint>

namespace ckptd::bench {

// Both are queued on the legacy default stream.
void FillRandom(uint64_t* words, uint64_t count, uint64_t seed);
// Sets `*wrong`, which is in GPU memory, if any word is not what FillRandom writes.
void FlagWrong(const uint64_t* words, uint64_t count, uint64_t seed, unsigned* wrong);

}  // namespace ckptd::bench

#endif  // CKPTD_BENCH_GPU_RANDOM_H_
