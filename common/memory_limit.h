// How much memory this process may use, for the defaults of its budgets.
#ifndef CKPTD_COMMON_MEMORY_LIMIT_H_
#define CKPTD_COMMON_MEMORY_LIMIT_H_

#include <cstdint>
#include <filesystem>

namespace ckptd {

// The host's, or the lowest limit of the process's cgroup and those above it, of either version.
// `root` is where /proc and /sys are.
uint64_t MemoryLimit(const std::filesystem::path& root = "/");
// How much more it can take now, with the page cache counted as free: the least that the host and
// those cgroups have left.
uint64_t FreeMemory(const std::filesystem::path& root = "/");

}  // namespace ckptd

#endif  // CKPTD_COMMON_MEMORY_LIMIT_H_
