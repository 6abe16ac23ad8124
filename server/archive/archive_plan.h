// What is to happen next between a store and its archive. Plain values in, plain values out.
#ifndef CKPTD_SERVER_ARCHIVE_ARCHIVE_PLAN_H_
#define CKPTD_SERVER_ARCHIVE_ARCHIVE_PLAN_H_

#include <string>
#include <vector>

#include "server/archive/archive_index.h"
#include "server/catalog/archive_records.h"

namespace ckptd::server {

// It points into the snapshot and the index.
struct ArchivePlan {
  using Entries = std::vector<const v1::Root*>;
  using Summaries = std::vector<v1::Summary>;

  // In the catalog.
  Entries to_adopt;  // In each run the highest step first, since its rules of retention count.
  Entries to_mark;
  Summaries to_unmark;
  Summaries incomplete;  // They are only in the archive, which lacks files of theirs.
  Summaries to_evict;    // They are damaged on the disks.
  Summaries to_forget;

  // In the archive.
  Summaries to_pin;
  Summaries to_unpin;
  Entries to_withdraw;
  Entries to_clean;  // Pending entries.

  // To send. Each list has the most urgent first.
  Summaries latest;
  Summaries kept;  // Retention would keep them after later saves too.
  Summaries others;

  std::vector<std::string> conflicts;  // Runs that are left alone on both sides.
};

ArchivePlan PlanArchive(const ArchiveRecords::Snapshot& snapshot, const ArchiveIndex& index,
                        bool began_empty);

// Those of its packs that the archive lacks, or has never been checked to have for it.
PacksToSend PacksFor(const v1::Root& root, const ArchiveIndex& index);
// The files that go with these pending entries, less the entries themselves.
std::vector<std::string> GarbageOf(const ArchivePlan::Entries& cleaned, const ArchiveIndex& index);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_ARCHIVE_PLAN_H_
