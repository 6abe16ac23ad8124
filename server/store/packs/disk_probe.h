// How fast the data directories are by themselves, with no link and no digests.
#ifndef CKPTD_SERVER_STORE_PACKS_DISK_PROBE_H_
#define CKPTD_SERVER_STORE_PACKS_DISK_PROBE_H_

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

// In bytes a second.
struct DiskRates {
  double write;  // Until synced.
  double read;
};

// Writes scratch packs as a save would, reads them back, and deletes them. It takes at most half of
// the free space. Each half stops at `limit`, or once it is no longer wanted.
absl::StatusOr<DiskRates> MeasureDisks(PackStore& packs, uint64_t bytes, absl::Duration limit,
                                       const std::function<bool()>& wanted);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_DISK_PROBE_H_
