// What the program shares with other processes, with devices and with the CPU, apart from its
// blocks.
#ifndef CKPTD_CLIENT_PRELOAD_SHARING_H_
#define CKPTD_CLIENT_PRELOAD_SHARING_H_

#include <cstdint>
#include <map>
#include <mutex>

namespace ckptd::preload {

inline constexpr char kExportsMemory[] = "it has exported GPU memory to other processes";
inline constexpr char kImportsMemory[] = "it has imported GPU memory from another process";

// Each of these is an obstacle to a suspend, while it lasts. Thread-safe.
class Sharing {
 public:
  // A thing is an address or a handle of the driver's.
  void Begin(uint64_t thing, const char* obstacle);
  void End(uint64_t thing);
  // It lasts while any process or device has the dma-buf, which is not told here.
  void WatchDmaBuf(int fd);
  void RefuseForGood(const char* obstacle) { Begin(UINT64_MAX, obstacle); }

  const char* Obstacle();

 private:
  bool HasDmaBuf() const;

  std::mutex mutex_;
  std::map<uint64_t, const char*> things_;
  int dma_bufs_ = -1;  // An epoll set, which a file leaves when its last reference goes.
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_SHARING_H_
