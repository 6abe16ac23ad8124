// Which bytes of a restore have landed. It does not depend on how they were cut into batches, which
// may differ from one try to the next.
#ifndef CKPTD_CLIENT_PLAN_COVERAGE_H_
#define CKPTD_CLIENT_PLAN_COVERAGE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "client/memory/region.h"
#include "common/layout/ranges.h"

namespace ckptd::client {

// A region stands for the part of a stored shard that goes there. Not thread-safe.
class Coverage {
 public:
  void Add(std::span<const Span> spans);
  // Of the region's first `bytes`, in order.
  absl::InlinedVector<Span, 1> Missing(const Region* region, uint64_t bytes) const;

 private:
  // Ascending, and apart from each other.
  absl::flat_hash_map<const Region*, absl::InlinedVector<Range, 1>> landed_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_COVERAGE_H_
