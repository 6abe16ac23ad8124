#include "server/store/disk/posix_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>

namespace ckptd::server {

bool IsInMemory(int fd) {
  struct statfs facts{};
  return fstatfs(fd, &facts) == 0 && facts.f_type == TMPFS_MAGIC;
}

absl::Status PosixFile::Stalled(bool write, int error) const {
  if (error == 0 && !write) return Error(Code::kDataLoss, path_, " is shorter than it was written");
  return ErrnoError(error == 0 ? EIO : error,
                    absl::StrCat(write ? "cannot write " : "cannot read ", path_));
}

absl::Status PosixFile::Check(int result, absl::string_view verb) const {
  const int error = errno;
  return result == 0 ? absl::OkStatus()
                     : ErrnoError(error, absl::StrCat("cannot ", verb, " ", path_));
}

absl::Status PosixFile::Read(uint64_t offset, std::span<std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t moved =
        pread(fd(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return Stalled(false, moved == 0 ? 0 : errno);
    done += moved;
  }
  return absl::OkStatus();
}

absl::Status PosixFile::Write(uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t moved =
        pwrite(fd(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return Stalled(true, moved == 0 ? 0 : errno);
    done += moved;
  }
  return absl::OkStatus();
}

absl::Status PosixFile::Allocate(uint64_t length) {
  // There it would be one thread zeroing every page, which takes longer than all the writes.
  if (in_memory_) return Truncate(length);
  int result = 0;
  do {
    result = fallocate(fd(), 0, 0, static_cast<off_t>(length));
  } while (result != 0 && errno == EINTR);
  if (result != 0 && errno == EOPNOTSUPP) return Truncate(length);
  return Check(result, "allocate");
}

absl::Status PosixFile::Truncate(uint64_t length) {
  return Check(ftruncate(fd(), static_cast<off_t>(length)), "truncate");
}

absl::Status PosixFile::Sync() { return Check(fdatasync(fd()), "sync"); }

absl::StatusOr<uint64_t> PosixFile::Size() {
  struct stat facts{};
  RETURN_IF_ERROR(Check(fstat(fd(), &facts), "stat"));
  return facts.st_size;
}

}  // namespace ckptd::server
