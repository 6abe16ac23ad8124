#include "common/pages.h"

#include <cerrno>

#include "common/limits.h"
#include "common/text.h"

namespace ckptd {

absl::StatusOr<Pages> Pages::Allocate(size_t bytes) {
  // Aligned to a huge page, which makes pinning for every disk request far cheaper.
  constexpr size_t kHugePage = 2 * kMiB;
  const size_t length = bytes + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    return ErrnoError(errno, absl::StrCat("cannot allocate ", FormatBytes(bytes)));
  }
  void* start = mapping;
  size_t space = length;
  std::align(kHugePage, bytes, start, space);
  Pages pages(mapping, length, {static_cast<std::byte*>(start), bytes});
  if (madvise(mapping, length, MADV_DONTFORK) != 0) return ErrnoError(errno, "MADV_DONTFORK");
  madvise(mapping, length, MADV_HUGEPAGE);  // Only a hint.
  return pages;
}

}  // namespace ckptd
