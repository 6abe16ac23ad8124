#include "common/memory_limit.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace ckptd {

uint64_t MemoryLimit(const std::filesystem::path& root) {
  uint64_t least = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    // A container may see only its own group, at the top, whatever its path is said to be.
    std::filesystem::path group = root / "sys/fs/cgroup" / fields[1];
    for (const std::filesystem::path& part : std::filesystem::path(fields[2])) {
      group /= part.relative_path();
      for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
        if (uint64_t limit = 0; std::ifstream(group / name) >> limit)
          least = std::min(least, limit);
      }
    }
  }
  return least;
}

}  // namespace ckptd
