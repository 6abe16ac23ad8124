// Sets of bytes within a file or a shard.
#ifndef CKPTD_COMMON_LAYOUT_RANGES_H_
#define CKPTD_COMMON_LAYOUT_RANGES_H_

#include <cstdint>
#include <vector>

namespace ckptd {

struct Range {
  uint64_t begin;
  uint64_t end;

  uint64_t length() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Ascending, and apart from each other.
using Ranges = std::vector<Range>;

// What `used`, in any order, leaves of a file: the gaps that are aligned, and worth freeing.
Ranges GapsAround(std::vector<Range> used, uint64_t length);
Ranges InBoth(const Ranges& a, const Ranges& b);
Ranges Without(const Ranges& all, const Ranges& some);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_RANGES_H_
