// Copying a pack from one disk to another.
#ifndef CKPTD_SERVER_STORE_PACKS_PACK_COPY_H_
#define CKPTD_SERVER_STORE_PACKS_PACK_COPY_H_

#include <functional>
#include <memory>
#include <string>

#include "server/store/disk/atomic_file.h"

namespace ckptd::server {

// The copy is synced, and has been read back from its disk. Holes stay holes. `go_on` is asked now
// and then.
absl::StatusOr<std::unique_ptr<AtomicFile>> CopyPack(Disk& disk, const std::string& from,
                                                     const std::string& temporary,
                                                     const std::function<bool()>& go_on);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_PACK_COPY_H_
