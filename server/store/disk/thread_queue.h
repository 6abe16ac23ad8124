// An IoQueue that makes blocking calls on a few threads. It works with any File.
#ifndef CKPTD_SERVER_STORE_DISK_THREAD_QUEUE_H_
#define CKPTD_SERVER_STORE_DISK_THREAD_QUEUE_H_

#include <memory>

#include "server/store/disk/disk.h"

namespace ckptd::server {

absl::StatusOr<std::unique_ptr<IoQueue>> NewThreadQueue();

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_THREAD_QUEUE_H_
