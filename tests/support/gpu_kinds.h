// The ways in which programs get memory on a real GPU.
#ifndef CKPTD_TESTS_SUPPORT_GPU_KINDS_H_
#define CKPTD_TESTS_SUPPORT_GPU_KINDS_H_

#include <string>
#include <vector>

#include "tests/support/buffer.h"

namespace ckptd::test {

// Throws unless it is 0.
void Cuda(int result);
// Empty if there is one.
std::string WhyNoGpu();

// "cudaMalloc", "vmm", "pool" or "managed".
MemoryKind GpuKind(const char* name);
// "vmm", with mappings of this size.
MemoryKind MappedKind(size_t mapping_bytes);
std::vector<MemoryKind> GpuKinds();

size_t FreeGpuBytes();

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_GPU_KINDS_H_
