// What nvcc gives a .cu file without being asked, declared for clang-tidy. No build includes this.
#ifndef CKPTD_TOOLS_CUDA_BUILTINS_H_
#define CKPTD_TOOLS_CUDA_BUILTINS_H_

#define __CUDACC__
#define __grid_constant__
#include <cuda_runtime_api.h>

extern const __device__ uint3 threadIdx, blockIdx, blockDim;

__device__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
__device__ ulonglong2 __ldcs(const ulonglong2* address);
__device__ void __stcs(ulonglong2* address, ulonglong2 value);
__device__ unsigned long __shfl_xor_sync(unsigned lanes, unsigned long value, int bits);
__device__ unsigned __shfl_up_sync(unsigned lanes, unsigned value, unsigned step);
__device__ unsigned __popc(unsigned bits);
__device__ int __ffs(int bits);
__device__ int __syncthreads_or(int value);
__device__ unsigned atomicAdd(unsigned* address, unsigned value);
__device__ unsigned atomicMax(unsigned* address, unsigned value);
__device__ unsigned atomicOr(unsigned* address, unsigned bits);
__device__ unsigned atomicXor(unsigned* address, unsigned bits);
__device__ unsigned min(unsigned a, unsigned b);
__device__ unsigned long __umul64hi(unsigned long a, unsigned long b);

extern "C" int __cudaPushCallConfiguration(dim3 groups, dim3 threads, size_t shared = 0,
                                           void* stream = 0);

#endif  // CKPTD_TOOLS_CUDA_BUILTINS_H_
