#include "common/pages.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>

#include "common/limits.h"
#include "common/text.h"

namespace ckptd {
namespace {

constexpr size_t kHugePage = 2 * kMiB;

}  // namespace

absl::StatusOr<Pages> Pages::Allocate(size_t bytes) {
  // Aligned to a huge page, which makes pinning for every disk request far cheaper.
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

absl::StatusOr<std::pair<Pages, Fd>> Pages::AllocateShared(size_t bytes) {
  Fd fd(memfd_create("ckpt-slots", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    const int error = errno;
    return ErrnoError(error, absl::StrCat("cannot share ", FormatBytes(bytes)));
  }
  ASSIGN_OR_RETURN(Pages pages, MapShared(fd, bytes));
  // MADV_COLLAPSE, of Linux 6.1: huge pages, which shared memory does not get by default. Each
  // needs one small page to grow from.
  constexpr int kCollapse = 25;
  for (size_t at = 0; at < bytes; at += kHugePage) pages.bytes()[at] = std::byte{0};
  madvise(pages.bytes().data(), bytes, kCollapse);
  return std::pair(std::move(pages), std::move(fd));
}

absl::StatusOr<Pages> Pages::MapShared(const Fd& fd, size_t bytes) {
  struct stat file{};
  struct statfs system{};
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd.get(), &file) != 0 ||
      std::cmp_less(file.st_size, bytes) || fstatfs(fd.get(), &system) != 0 ||
      system.f_type != TMPFS_MAGIC) {
    return Error(Code::kInvalidArgument, "shared slots must be a sealed memfd of ",
                 FormatBytes(bytes));
  }
  ASSIGN_OR_RETURN(Pages pages, Allocate(bytes));
  void* start = pages.bytes().data();
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd.get(), 0) ==
          MAP_FAILED ||
      madvise(start, bytes, MADV_DONTFORK) != 0) {
    return ErrnoError(errno, "cannot map shared slots");
  }
  return pages;
}

}  // namespace ckptd
