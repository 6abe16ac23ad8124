#include "common/memory_limit.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/limits.h"

namespace ckptd {
namespace {

struct MemoryGroup {
  std::filesystem::path folder;
  uint64_t limit;
};

// Those that have a limit.
std::vector<MemoryGroup> MemoryGroups(const std::filesystem::path& root) {
  std::vector<MemoryGroup> limited;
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
          limited.push_back({group, limit});
      }
    }
  }
  return limited;
}

// The number after this word, or with none the first. 0 if there is no such file or word.
uint64_t NumberIn(const std::filesystem::path& path, const std::string& word = "") {
  std::ifstream file(path);
  for (std::string read; read != word && file >> read;) {
  }
  uint64_t number = 0;
  file >> number;
  return number;
}

}  // namespace

uint64_t MemoryLimit(const std::filesystem::path& root) {
  uint64_t least = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const MemoryGroup& group : MemoryGroups(root)) least = std::min(least, group.limit);
  return least;
}

uint64_t FreeMemory(const std::filesystem::path& root) {
  uint64_t least = NumberIn(root / "proc/meminfo", "MemAvailable:") * kKiB;
  for (const auto& [folder, limit] : MemoryGroups(root)) {
    // Each version of cgroups has one of the two names.
    const uint64_t charged =
        NumberIn(folder / "memory.current") + NumberIn(folder / "memory.usage_in_bytes");
    const uint64_t cached = std::max(NumberIn(folder / "memory.stat", "inactive_file"),
                                     NumberIn(folder / "memory.stat", "total_inactive_file"));
    const uint64_t used = charged - std::min(charged, cached);
    least = std::min(least, limit - std::min(limit, used));
  }
  return least;
}

}  // namespace ckptd
