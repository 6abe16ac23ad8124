#include "server/archive/evictor.h"

#include <algorithm>
#include <span>

#include "server/catalog/steps.h"

namespace ckptd::server {

std::vector<v1::Summary> Evictable(const Runs& runs) {
  std::vector<v1::Summary> found;
  for (const auto& [key, steps] : runs) {
    const Record* latest = LatestUndamaged(steps);
    for (const auto& [step, record] : steps) {
      if (record.archived && record.on_disks && (&record != latest || record.only_archived))
        found.push_back(record.summary);
    }
  }
  std::ranges::stable_sort(found, {}, &v1::Summary::created_unix_ms);
  return found;
}

bool EvictSome(ArchiveRecords& records, size_t count) {
  const v1::ArchiveState state = records.archive_state();
  const absl::StatusOr<ArchiveRecords::Snapshot> snapshot = records.TakeSnapshot();
  // The marks may then be about another archive, or another store may be deleting from this one.
  if (!snapshot.ok() || !state.read() || state.refused()) return false;
  const std::vector<v1::Summary> evictable = Evictable(snapshot->runs);
  for (std::span<const v1::Summary> left = evictable; !left.empty();) {
    const std::span<const v1::Summary> some = left.first(std::min(count, left.size()));
    if (records.Evict(some)) return true;
    left = left.subspan(some.size());
  }
  return false;
}

bool EvictAhead(ArchiveRecords& records, const VolumeSet& volumes) {
  const uint64_t free = volumes.TotalFreeBytes().value_or(UINT64_MAX);
  if (free >= volumes.TotalSizeBytes() / 10 || !records.archive_state().trouble().empty())
    return false;
  uint64_t largest = 0;
  for (const auto& [key, steps] :
       records.TakeSnapshot().value_or(ArchiveRecords::Snapshot()).runs) {
    for (const auto& [step, record] : steps)
      largest = std::max(largest, record.summary.stored_bytes());
  }
  return free / 4 < largest && EvictSome(records, 1);
}

}  // namespace ckptd::server
