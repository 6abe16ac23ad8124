// An owned file descriptor.
#ifndef CKPTD_COMMON_FD_H_
#define CKPTD_COMMON_FD_H_

#include <unistd.h>

#include <utility>

namespace ckptd {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (valid()) close(fd_);
  }

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace ckptd

#endif  // CKPTD_COMMON_FD_H_
