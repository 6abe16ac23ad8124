// Whether one kind of memory gets to a server and back, by the path that was asked for.
#ifndef CKPTD_TESTS_HARDWARE_ACCEPTANCE_H_
#define CKPTD_TESTS_HARDWARE_ACCEPTANCE_H_

#include <cstddef>
#include <string>

#include "tests/support/buffer.h"

namespace ckptd::test {

struct Outcome {
  enum Verdict {
    kDirect,
    kStaged,  // As it is meant to be, on this path.
    kFailed,  // Also if it was staged, and should not have been.
  };
  Verdict verdict;
  std::string detail;
};

// `path` is "dma-buf", "peermem" or a transport. It saves under `url`, and removes that again.
Outcome TryPath(const std::string& url, const std::string& path, const MemoryKind& kind,
                size_t bytes);

struct Allocations {
  size_t count;
  size_t bytes;           // Of each.
  bool adjacent = false;  // They are parts of one buffer of the kind.
};

// Restores into that many tensors, which is where registering costs most. Only a few of them
// differ, so that the server stores little.
Outcome TryAllocations(const std::string& url, const std::string& path, const MemoryKind& kind,
                       const Allocations& allocations);

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_HARDWARE_ACCEPTANCE_H_
