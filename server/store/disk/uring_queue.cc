#include "server/store/disk/uring_queue.h"

#include <liburing.h>

#include <cerrno>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>

#include "common/log.h"
#include "server/store/disk/posix_file.h"

namespace ckptd::server {
namespace {

constexpr unsigned kDepth = 64;

class UringQueue final : public IoQueue {
 public:
  explicit UringQueue(const io_uring& ring) : ring_(ring) {}

  ~UringQueue() override {
    waiting_.clear();
    while (!running_.empty()) {
      io_uring_cqe* ready = nullptr;
      io_uring_wait_cqe(&ring_, &ready);
      Reap();
    }
    io_uring_queue_exit(&ring_);
  }

  void Submit(Request request) override {
    waiting_.push_back(std::move(request));
    Start();
  }

  std::vector<Completion> Reap() override {
    std::vector<Completion> done;
    for (io_uring_cqe* ready = nullptr; io_uring_peek_cqe(&ring_, &ready) == 0;) {
      const int result = ready->res;
      Request request = std::move(running_.extract(ready->user_data).mapped());
      io_uring_cqe_seen(&ring_, ready);
      if (result <= 0 && result != -EINTR && result != -EAGAIN && !request.bytes.empty()) {
        done.push_back({request.tag, FileOf(request).Stalled(request.write, -result)});
        continue;
      }
      const size_t moved = std::max(result, 0);
      request.offset += moved;
      request.bytes = request.bytes.subspan(moved);
      if (request.bytes.empty()) {
        done.push_back({request.tag, absl::OkStatus()});
      } else {
        waiting_.push_front(std::move(request));
      }
    }
    Start();
    return done;
  }

  int fd() const override { return ring_.ring_fd; }

 private:
  static const PosixFile& FileOf(const Request& request) {
    return static_cast<const PosixFile&>(*request.file);
  }

  void Start() {
    for (; !waiting_.empty() && running_.size() < kDepth; waiting_.pop_front()) {
      Request& request = waiting_.front();
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_rw(request.write ? IORING_OP_WRITE : IORING_OP_READ, entry,
                       FileOf(request).fd(), request.bytes.data(), request.bytes.size(),
                       request.offset);
      entry->user_data = ++count_;
      running_.emplace(count_, std::move(request));
    }
    while (io_uring_sq_ready(&ring_) > 0) {
      const int result = io_uring_submit(&ring_);
      if (result >= 0) continue;
      if (result != -EINTR && result != -EAGAIN && result != -ENOMEM) {
        // Entries cannot be taken back, so their buffers could never be used again.
        Log(Level::kError, ErrnoError(-result, "io_uring refuses requests").message());
        std::abort();
      }
      std::this_thread::yield();
    }
  }

  io_uring ring_;
  uint64_t count_ = 0;
  std::deque<Request> waiting_;
  std::map<uint64_t, Request> running_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<IoQueue>> NewUringQueue() {
  io_uring ring{};
  if (const int result = io_uring_queue_init(kDepth, &ring, 0); result < 0) {
    return ErrnoError(-result, "cannot set up io_uring");
  }
  auto queue = std::make_unique<UringQueue>(ring);
  // This feature came with the read and write operations, in Linux 5.6.
  if ((ring.features & IORING_FEAT_RW_CUR_POS) == 0) {
    return absl::InternalError("this kernel's io_uring is too old");
  }
  return queue;
}

}  // namespace ckptd::server
