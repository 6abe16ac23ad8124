// Work on long lists, such as a description of 100,000 tensors, with several threads.
#ifndef CKPTD_COMMON_PARALLEL_H_
#define CKPTD_COMMON_PARALLEL_H_

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace ckptd {

// Starting a thread pays for about this many tensors.
inline constexpr size_t kTensorsAtOnce = 4096;

// Calls `work(begin, end)` for runs of `each` of the numbers below `count`. A single run takes no
// thread. Returns the failure of the first run that has one. Later runs may then be left out.
absl::Status InParallel(size_t count, size_t each,
                        absl::FunctionRef<absl::Status(size_t begin, size_t end)> work);

// For work that mostly waits. Calls it for each number below `count`, in order, on up to `threads`
// threads of its own. After a failure, it begins no more.
absl::Status SeveralAtOnce(size_t count, size_t threads,
                           absl::FunctionRef<absl::Status(size_t index)> work);

}  // namespace ckptd

#endif  // CKPTD_COMMON_PARALLEL_H_
