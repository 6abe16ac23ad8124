// accept URL MIB PATH... tries each of this machine's kinds of memory on those paths.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/limits.h"
#include "tests/hardware/acceptance.h"

#ifdef CKPT_ACCEPT_CUDA
#include "tests/support/gpu_kinds.h"
#endif

namespace ckptd::test {
namespace {

std::atomic<bool> refuse_dma_buf = false;

std::vector<MemoryKind> KindsFor(const std::string& path) {
  std::vector<MemoryKind> kinds;
#ifdef CKPT_ACCEPT_CUDA
  if (WhyNoGpu().empty() && path != "rdma") kinds = GpuKinds();
#endif
  if (path != "dma-buf" && path != "peermem" && path != "gds") kinds.push_back(HostKind());
  return kinds;
}

// As a model of 40 GB has them, with PyTorch's usual allocator and with its expandable segments.
std::vector<std::pair<MemoryKind, Allocations>> ManyAllocations(
    [[maybe_unused]] const std::string& path) {
#ifdef CKPT_ACCEPT_CUDA
  if (WhyNoGpu().empty() && path != "rdma" && path != "tcp" && path != "gds") {
    constexpr size_t kEach = 20 * kMiB;
    const size_t count = std::min<size_t>(2000, FreeGpuBytes() / 4 * 3 / kEach);
    return {{GpuKind("cudaMalloc"), {count, kEach}}, {MappedKind(kEach), {count, kEach, true}}};
  }
#endif
  return {};
}

int Accept(const std::vector<std::string>& words) {
  constexpr std::array kVerdicts = {"direct", "staged", "FAILED"};
  uint32_t mib = 0;
  if (words.size() < 3 || !absl::SimpleAtoi(words[1], &mib) || mib == 0) {
    std::fputs("usage: accept URL MIB PATH...\n", stderr);
    return 2;
  }
  // Whether the direct path works is the question, however far the NIC is.
  setenv("CKPT_RDMA_STAGING", "never", 1);
  int status = 0;
  for (size_t at = 2; at < words.size(); ++at) {
    const std::string& path = words[at];
    refuse_dma_buf = path == "peermem";
    const std::vector<MemoryKind> kinds = KindsFor(path);
    if (kinds.empty()) {
      std::printf("%-21sFAILED  this program finds no GPU, or was built without nvcc\n",
                  path.c_str());
      status = 1;
    }
    const auto show = [&](const MemoryKind& kind, const Outcome& outcome) {
      std::printf("%-9s%-12s%-8s%s\n", path.c_str(), kind.name, kVerdicts[outcome.verdict],
                  outcome.detail.c_str());
      std::fflush(stdout);
      if (outcome.verdict == Outcome::kFailed) status = 1;
    };
    for (const MemoryKind& kind : kinds)
      show(kind, TryPath(words[0], path, kind, mib * kMiB + 12'345));
    for (const auto& [kind, allocations] : ManyAllocations(path))
      show(kind, TryAllocations(words[0], path, kind, allocations));
  }
  return status;
}

}  // namespace
}  // namespace ckptd::test

// The library takes nvidia-peermem only where this fails.
extern "C" ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova,
                                     int fd, int access) {
  if (ckptd::test::refuse_dma_buf) {
    errno = EOPNOTSUPP;
    return nullptr;
  }
  return reinterpret_cast<decltype(&ibv_reg_dmabuf_mr)>(dlsym(RTLD_NEXT, "ibv_reg_dmabuf_mr"))(
      pd, offset, length, iova, fd, access);
}

int main(int argc, char** argv) { return ckptd::test::Accept({argv + 1, argv + argc}); }
