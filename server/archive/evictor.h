// Making room on the disks, by taking archived checkpoints off them.
#ifndef CKPTD_SERVER_ARCHIVE_EVICTOR_H_
#define CKPTD_SERVER_ARCHIVE_EVICTOR_H_

#include <cstddef>
#include <vector>

#include "server/catalog/archive_records.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

// The oldest first. A run's latest checkpoint stays, once it is whole on the disks.
std::vector<v1::Summary> Evictable(const Runs& runs);

// Takes about `count`, and returns whether it took any.
bool EvictSome(ArchiveRecords& records, size_t count);
// Takes one if less is free than a tenth of the disks, and than four of the largest checkpoint. So
// a save seldom has to wait for room.
bool EvictAhead(ArchiveRecords& records, const VolumeSet& volumes);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_EVICTOR_H_
