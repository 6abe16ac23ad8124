// The real Disk.
#ifndef CKPTD_SERVER_STORE_DISK_POSIX_DISK_H_
#define CKPTD_SERVER_STORE_DISK_POSIX_DISK_H_

#include <memory>

#include "server/store/disk/disk.h"

namespace ckptd::server {

enum class IoEngine { kUring, kThreads };

std::unique_ptr<Disk> NewPosixDisk(IoEngine engine);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_POSIX_DISK_H_
