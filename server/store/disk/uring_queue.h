// An IoQueue on io_uring, for PosixFiles.
#ifndef CKPTD_SERVER_STORE_DISK_URING_QUEUE_H_
#define CKPTD_SERVER_STORE_DISK_URING_QUEUE_H_

#include <memory>

#include "server/store/disk/disk.h"

namespace ckptd::server {

// Fails where io_uring is blocked, as it is by default in Docker and containerd.
absl::StatusOr<std::unique_ptr<IoQueue>> NewUringQueue();

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_URING_QUEUE_H_
