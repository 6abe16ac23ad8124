// The socket on which `ckpt` and the importers of IPC handles reach this process.
#ifndef CKPTD_CLIENT_PRELOAD_LISTENER_H_
#define CKPTD_CLIENT_PRELOAD_LISTENER_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "client/preload/interface.h"

namespace ckptd::preload {

// It serves only the process's own user, and root. Thread-safe.
class Listener {
 public:
  // Starts its thread, the first time.
  void Start();
  // The end of its socket's name, or 0 if it has none.
  uint64_t id() const { return id_; }
  void CloseInChild();

 private:
  void Accept();
  void Converse(int connection);
  void HandOver(int connection, Ask ask);

  std::atomic<bool> started_ = false;
  std::atomic<uint64_t> id_ = 0;
  std::atomic<int> socket_ = -1;
  std::mutex command_mutex_;
  std::atomic<int> command_ = -1;  // The connection that has that lock.
  Serve* serve_ = nullptr;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_LISTENER_H_
