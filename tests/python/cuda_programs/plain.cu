// Mixes integers for ever, through the runtime and through the driver that it links.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kWords = size_t{1} << 25;

__global__ void Mix(const unsigned long long* from, unsigned long long* to) {
  const size_t at = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  to[at] = from[(at + 12345) % kWords] * 6364136223846793005ULL + (from[at] >> 29) + at;
}

void Check(int result) {
  if (result == 0) return;
  std::fprintf(stderr, "CUDA error %d\n", result);
  std::exit(1);
}

}  // namespace

int main() {
  constexpr size_t kBytes = kWords * sizeof(unsigned long long);
  unsigned long long* state = nullptr;
  Check(cudaMalloc(&state, kBytes));
  Check(cudaMemset(state, 0, kBytes));
  while (true) {
    CUdeviceptr scratch = 0;
    Check(cuMemAlloc(&scratch, kBytes));
    auto* const other = reinterpret_cast<unsigned long long*>(scratch);
    Mix<<<kWords / 256, 256>>>(state, other);
    Mix<<<kWords / 256, 256>>>(other, state);
    Check(cuMemFree(scratch));
    unsigned long long word = 0;
    Check(cudaMemcpy(&word, state + kWords / 2, sizeof(word), cudaMemcpyDeviceToHost));
    std::printf("%llu\n", word);
    std::fflush(stdout);
  }
}
