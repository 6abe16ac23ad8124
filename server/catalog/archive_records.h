// What a catalog keeps for the sake of an archive, and does at the archiver's request.
#ifndef CKPTD_SERVER_CATALOG_ARCHIVE_RECORDS_H_
#define CKPTD_SERVER_CATALOG_ARCHIVE_RECORDS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "ckptd/archive.pb.h"
#include "common/status.h"
#include "common/wait.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/records.h"

namespace ckptd::server {

// Packs of a checkpoint, by their places in its root.
struct PacksToSend {
  std::vector<uint32_t> packs;
  std::set<uint32_t> if_wrong;  // The archive has a file for these, which may be right.
};

// Told of each pack that the archive now has, by several threads.
using PackSent = std::function<void(uint32_t pack)>;

// Thread-safe.
class ArchiveRecords {
 public:
  struct Snapshot {
    Runs runs;  // Without holds.
    // By id: the removed checkpoints that the archive may have, once nobody reads them.
    std::map<std::string, v1::Summary> removed;
    std::set<std::string> others;  // The ids of those that are known, and are in neither.
    std::set<std::string> stores;  // The store's id, and those of any that it was made from.
  };

  virtual ~ArchiveRecords() = default;

  virtual std::string store_id() const = 0;
  // One server of a store works on its archive.
  virtual bool IsInChargeOfArchive() const = 0;
  virtual v1::ArchiveState archive_state() = 0;
  virtual absl::Status ChangeArchiveState(const std::function<void(v1::ArchiveState&)>& change) = 0;

  // It changes when a checkpoint is committed, removed, pinned or found damaged.
  virtual uint64_t changes() const = 0;
  virtual absl::StatusOr<Snapshot> TakeSnapshot() = 0;

  // `reader` is from Find.
  virtual absl::Status SendPacks(const CheckpointReader& reader, const PacksToSend& packs,
                                 const PackSent& sent, const CancelCheck& cancel_check) = 0;
  // An entry is the root of a manifest, without its parts.
  virtual absl::Status MarkArchived(const v1::Root& entry) = 0;
  virtual absl::Status MarkNotArchived(const v1::Summary& which) = 0;
  // It is only in the archive, which lacks some of its files. So it is damaged.
  virtual absl::Status MarkIncomplete(const v1::Summary& which) = 0;
  // Lists a checkpoint that only the archive has.
  virtual absl::Status Adopt(const v1::Root& entry, bool pinned) = 0;
  // The archive has no more of it.
  virtual absl::Status ForgetRemoved(const v1::Summary& which) = 0;

  // Takes archived checkpoints off the disks, but for those that are being read. Returns whether it
  // took any.
  virtual bool Evict(std::span<const v1::Summary> which) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_ARCHIVE_RECORDS_H_
