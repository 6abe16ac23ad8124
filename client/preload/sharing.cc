#include "client/preload/sharing.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <string_view>

namespace ckptd::preload {
namespace {

constexpr char kExportsDmaBuf[] = "it has given GPU memory to a device, such as an RDMA NIC";

}  // namespace

void Sharing::Begin(uint64_t thing, const char* obstacle) {
  const std::lock_guard lock(mutex_);
  things_[thing] = obstacle;
}

void Sharing::End(uint64_t thing) {
  const std::lock_guard lock(mutex_);
  things_.erase(thing);
}

void Sharing::WatchDmaBuf(int fd) {
  const std::lock_guard lock(mutex_);
  if (dma_bufs_ < 0) dma_bufs_ = epoll_create1(EPOLL_CLOEXEC);
  epoll_event none{};
  if (epoll_ctl(dma_bufs_, EPOLL_CTL_ADD, fd, &none) != 0 && errno != EEXIST)
    things_[UINT64_MAX] = kExportsDmaBuf;
}

bool Sharing::HasDmaBuf() const {
  if (dma_bufs_ < 0) return false;
  const std::string path = "/proc/self/fdinfo/" + std::to_string(dma_bufs_);
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return true;
  std::array<char, 512> start{};
  const ssize_t count = read(fd, start.data(), start.size());
  close(fd);
  return count <= 0 || std::string_view(start.data(), count).find("tfd:") != std::string_view::npos;
}

const char* Sharing::Obstacle() {
  const std::lock_guard lock(mutex_);
  if (!things_.empty()) return things_.begin()->second;
  return HasDmaBuf() ? kExportsDmaBuf : nullptr;
}

}  // namespace ckptd::preload
