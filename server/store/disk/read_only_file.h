// A base for what reads like a file, and is none of the operating system's.
#ifndef CKPTD_SERVER_STORE_DISK_READ_ONLY_FILE_H_
#define CKPTD_SERVER_STORE_DISK_READ_ONLY_FILE_H_

#include "server/store/disk/disk.h"

namespace ckptd::server {

class ReadOnlyFile : public File {
 public:
  absl::Status Write(uint64_t /*offset*/, std::span<const std::byte> /*bytes*/) final {
    return Refused();
  }
  absl::Status Allocate(uint64_t /*length*/) final { return Refused(); }
  absl::Status Truncate(uint64_t /*length*/) final { return Refused(); }
  absl::Status Sync() final { return Refused(); }
  int fd() const final { return -1; }

 private:
  static absl::Status Refused() { return absl::InternalError("the file is read-only"); }
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_READ_ONLY_FILE_H_
