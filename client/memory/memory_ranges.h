// The caller's memory that an operation will move, which a transport may have to register.
#ifndef CKPTD_CLIENT_MEMORY_MEMORY_RANGES_H_
#define CKPTD_CLIENT_MEMORY_MEMORY_RANGES_H_

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "client/memory/memory.h"
#include "client/memory/region.h"

namespace ckptd::client {

struct MemoryRanges {
  std::map<Memory*, std::vector<std::span<std::byte>>> by_memory;
  bool written = false;  // By a restore.

  // Links reach only dense regions in place.
  void Add(Memory* memory, const Region& region) {
    if (region.pattern.dense() && region.pattern.run > 0) {
      by_memory[memory].push_back(Span::Whole(region).bytes());
    }
  }
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_MEMORY_RANGES_H_
