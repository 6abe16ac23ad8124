#include "client/plan/changed_blocks.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/limits.h"

namespace ckptd::client {
namespace {

constexpr size_t kMostRunsOfBlocks = 4096;

// Runs that are at most `gap` apart are joined.
Ranges ChangedRuns(std::span<const Digest> digests, absl::string_view stored, uint64_t gap) {
  Ranges runs;
  for (uint64_t block = 0; block < digests.size(); ++block) {
    if (DigestsMatch(digests.subspan(block, 1),
                     stored.substr(block * sizeof(Digest), sizeof(Digest)))) {
      continue;
    }
    if (runs.empty() || block - runs.back().end > gap) runs.push_back({block, block});
    runs.back().end = block + 1;
  }
  return runs;
}

}  // namespace

Ranges BlocksToSend(std::span<const Digest> digests, absl::string_view stored) {
  Ranges all = {{0, digests.size()}};
  if (stored.size() != digests.size_bytes()) return all;
  Ranges runs = ChangedRuns(digests, stored, 0);
  for (uint64_t gap = 1; runs.size() > kMostRunsOfBlocks; gap *= 2)
    runs = ChangedRuns(digests, stored, gap);
  uint64_t count = 0;
  for (const Range& run : runs) count += run.length();
  // A few blocks would keep a whole pack in an archive.
  return 4 * count > 3 * digests.size() ? all : runs;
}

Ranges BytesToSend(absl::string_view digests, absl::string_view stored, uint64_t bytes) {
  std::vector<Digest> aligned(BlockCount(bytes));
  digests.copy(reinterpret_cast<char*>(aligned.data()), aligned.size() * sizeof(Digest));
  Ranges runs = BlocksToSend(aligned, stored);
  for (Range& run : runs) run = {run.begin * kBlockBytes, std::min(run.end * kBlockBytes, bytes)};
  return runs;
}

}  // namespace ckptd::client
