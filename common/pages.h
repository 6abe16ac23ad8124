// Page-aligned memory for slots and staging: fit for O_DIRECT, a NIC and a GPU.
#ifndef CKPTD_COMMON_PAGES_H_
#define CKPTD_COMMON_PAGES_H_

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "common/fd.h"
#include "common/status.h"

namespace ckptd {

// Starts zeroed, costs nothing until touched, and is not inherited by a forked child.
class Pages {
 public:
  static absl::StatusOr<Pages> Allocate(size_t bytes);
  // Makes a sealed memfd, for another process to map too.
  static absl::StatusOr<std::pair<Pages, Fd>> AllocateShared(size_t bytes);
  // Refuses a descriptor that could shrink under the mapping.
  static absl::StatusOr<Pages> MapShared(const Fd& fd, size_t bytes);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  struct Unmap {
    size_t length;
    void operator()(void* mapping) const { munmap(mapping, length); }
  };

  Pages(void* mapping, size_t length, std::span<std::byte> bytes)
      : mapping_(mapping, Unmap{length}), bytes_(bytes) {}

  std::unique_ptr<void, Unmap> mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_PAGES_H_
