#include "client/formats/file_bytes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr uint64_t kLargestCopied = 64 * kKiB;

absl::Status Failed(absl::string_view verb, const std::filesystem::path& path) {
  const int error = errno;
  return ErrnoError(error, absl::StrCat("cannot ", verb, " ", Quote(path.string())));
}

}  // namespace

absl::Status FileBytes::Attach(int fd, uint64_t size, bool writable) {
  if (size <= kLargestCopied) {
    copy_.resize(size);
    bytes_ = copy_;
    errno = EIO;  // For a short read.
    const bool filled = writable || std::cmp_equal(pread(fd, copy_.data(), size, 0), size);
    return filled ? absl::OkStatus() : Failed("read", path_);
  }
  void* start = mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return Failed("map", path_);
  mapping_.reset(start, [size](void* mapped) { munmap(mapped, size); });
  bytes_ = {static_cast<std::byte*>(start), size};
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<FileBytes>> FileBytes::Open(const std::filesystem::path& path) {
  const Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (!fd.valid() || fstat(fd.get(), &facts) != 0) return Failed("open", path);
  if (!S_ISREG(facts.st_mode)) {
    return Error(Code::kInvalidArgument, Quote(path.string()), " is not a regular file");
  }
  auto file = std::make_shared<FileBytes>();
  file->path_ = path;
  RETURN_IF_ERROR(file->Attach(fd.get(), facts.st_size, false));
  return file;
}

absl::StatusOr<std::shared_ptr<FileBytes>> FileBytes::Create(const std::filesystem::path& path,
                                                             uint64_t size) {
  const Fd fd(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return Failed("create", path);
  errno = size == 0 ? 0 : posix_fallocate(fd.get(), 0, static_cast<off_t>(size));
  if (errno != 0) return Failed("find " + FormatBytes(size) + " for", path);
  auto file = std::make_shared<FileBytes>();
  file->path_ = path;
  RETURN_IF_ERROR(file->Attach(fd.get(), size, true));
  return file;
}

absl::Status FileBytes::Flush() const {
  if (mapping_ != nullptr) {
    return msync(mapping_.get(), bytes_.size(), MS_SYNC) == 0 ? absl::OkStatus()
                                                              : Failed("write", path_);
  }
  const Fd fd(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (!fd.valid()) return Failed("open", path_);
  errno = EIO;  // For a short write.
  const bool written =
      std::cmp_equal(pwrite(fd.get(), copy_.data(), copy_.size(), 0), copy_.size());
  return written && fdatasync(fd.get()) == 0 ? absl::OkStatus() : Failed("write", path_);
}

}  // namespace ckptd::client
