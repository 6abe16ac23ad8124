// A whole file as memory, to save from or restore into.
#ifndef CKPTD_CLIENT_FORMATS_FILE_BYTES_H_
#define CKPTD_CLIENT_FORMATS_FILE_BYTES_H_

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ckptd::client {

// A large file is mapped. A small one is copied, since a process may have only so many mappings.
class FileBytes {
 public:
  // The bytes must not be written to.
  static absl::StatusOr<std::shared_ptr<FileBytes>> Open(const std::filesystem::path& path);
  // Makes a new file, and reserves its space so that a full disk shows now.
  static absl::StatusOr<std::shared_ptr<FileBytes>> Create(const std::filesystem::path& path,
                                                           uint64_t size);

  std::span<std::byte> bytes() const { return bytes_; }
  absl::string_view text() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }
  // Makes what was written to a created file durable.
  absl::Status Flush() const;

 private:
  absl::Status Attach(int fd, uint64_t size, bool writable);

  std::filesystem::path path_;
  std::vector<std::byte> copy_;
  std::shared_ptr<void> mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_FILE_BYTES_H_
