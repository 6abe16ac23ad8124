// Dividing an operation's memory into windows, each of which is registered with a NIC as a whole.
#ifndef CKPTD_CLIENT_RDMA_WINDOWS_H_
#define CKPTD_CLIENT_RDMA_WINDOWS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "client/memory/memory.h"

namespace ckptd::client {

inline std::byte* EndOf(std::span<std::byte> bytes) { return bytes.data() + bytes.size(); }

// Cuts the union of `ranges` into windows of at most `largest` bytes, in ascending order. Ranges
// that only touch stay apart unless `join_neighbours`.
std::vector<std::span<std::byte>> CutIntoWindows(std::vector<std::span<std::byte>> ranges,
                                                 uint64_t largest, bool join_neighbours);

// Of whole allocations, and not of tensors. Adjacent mappings share a window where the driver can
// export them together, as it can those of PyTorch's expandable segments.
std::vector<std::span<std::byte>> PlanWindows(Memory& memory,
                                              std::vector<std::span<std::byte>> ranges,
                                              uint64_t largest);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_WINDOWS_H_
