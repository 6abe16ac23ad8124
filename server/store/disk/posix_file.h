// A File over a descriptor.
#ifndef CKPTD_SERVER_STORE_DISK_POSIX_FILE_H_
#define CKPTD_SERVER_STORE_DISK_POSIX_FILE_H_

#include <string>

#include "common/fd.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Whether it is on tmpfs.
bool IsInMemory(int fd);

class PosixFile final : public File {
 public:
  PosixFile(Fd fd, std::string path)
      : fd_(std::move(fd)), path_(std::move(path)), in_memory_(IsInMemory(fd_.get())) {}

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override;
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override;
  absl::Status Allocate(uint64_t length) override;
  absl::Status Truncate(uint64_t length) override;
  absl::Status Sync() override;
  absl::StatusOr<uint64_t> Size() override;

  int fd() const override { return fd_.get(); }
  bool in_memory() const override { return in_memory_; }

  // The status of a read or write that moved nothing. `error` is 0 at the end of the file.
  absl::Status Stalled(bool write, int error) const;

 private:
  absl::Status Check(int result, absl::string_view verb) const;

  Fd fd_;
  std::string path_;
  bool in_memory_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_POSIX_FILE_H_
