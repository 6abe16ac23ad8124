// Which packs exist, where they are, and who still needs them. Outside this class a pack is only an
// id.
#ifndef CKPTD_SERVER_STORE_PACKS_PACK_STORE_H_
#define CKPTD_SERVER_STORE_PACKS_PACK_STORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/id.h"
#include "common/layout/ranges.h"
#include "server/store/disk/disk.h"
#include "server/store/packs/budget.h"
#include "server/store/volumes/volume_set.h"

namespace ckptd::server {

struct Pack {
  Id id;
  std::atomic<bool> present = false;          // A volume has it.
  mutable std::atomic<bool> suspect = false;  // Some of it has failed a check.
};

// While any hold on a pack exists, the bytes that it covers stay. Manifests, open saves and readers
// all keep holds. Dropping one deletes nothing by itself, so shutting down cannot.
using PackHold = std::shared_ptr<const Pack>;

using PackHolds = std::vector<PackHold>;

// It must outlive its holds and charges. Thread-safe.
class PackStore {
 public:
  struct NewPack {
    PackHold hold;
    std::shared_ptr<File> file;
    uint64_t capacity;
  };

  // `quotas` is by prefix. The first Collect deletes the packs that have no hold by then.
  static absl::StatusOr<std::unique_ptr<PackStore>> Load(
      Disk& disk, const std::vector<std::string>& directories,
      const std::map<std::string, uint64_t>& quotas = {});

  VolumeSet& volumes() { return volumes_; }
  // Its packs that were missing are present again, for the holds that they have. Those that have no
  // hold are set aside, unless they became garbage while it was away.
  absl::Status AddVolume(const std::string& directory);
  // For a catalog that does not hold all that it needs of a volume that is away: `keep` is given
  // those packs instead. Call it before volumes are added.
  void GiveUnheldTo(std::function<void(PackHold)> keep) { keep_ = std::move(keep); }
  // Of the packs whose ids start with these bytes, should a volume that is away have any.
  void NoteGarbage(const std::string& prefix);
  // Its packs are missing from now on. Their files stay, and those that are open stay readable.
  enum class Only { kAlways, kIfEmpty };
  absl::Status RemoveVolume(const std::string& directory, Only only = Only::kAlways);
  // With those that are set aside.
  std::vector<Id> PacksOn(const std::string& directory);
  // Moves one to the emptiest volume, while `go_on`. Cancelled if it is to be tried again.
  absl::Status MoveOff(const std::string& directory, const Id& id,
                       const std::function<bool()>& go_on);

  // Preallocates `wanted` bytes, or as little as `needed` on a disk that is nearly full. A reserve
  // is always left for manifests, pins and removals.
  absl::StatusOr<NewPack> Create(const Id& id, const VolumeRef& volume, uint64_t needed,
                                 uint64_t wanted);
  // Has `fill` write a pack under another name, and then puts it durably in the place of any with
  // this id. It writes about `needed` bytes, to a direct file.
  absl::StatusOr<PackHold> Install(const Id& id, uint64_t length, uint64_t needed,
                                   const std::function<absl::Status(File& file)>& fill);

  // Covers all but `unused`, of a pack that may be missing. Once Collect has run, another hold must
  // cover the same meanwhile.
  PackHold Hold(const Id& id, Ranges unused = {});
  PackHolds HoldAll() { return HoldStartingWith(""); }
  // Of those whose ids start with these bytes.
  PackHolds HoldStartingWith(const std::string& prefix);
  bool Has(const Id& id);

  // For start-up. A pack that is set aside has another name, and counts as missing until it is
  // taken back. Taking back any other does nothing.
  absl::Status TakeBack(const Id& id);
  // Sets aside every pack that has no hold. What the holds leave unused of the others stays as it
  // is too, since a manifest that is away may use it.
  absl::Status SetAsideUnheld();
  std::vector<std::string> PathsSetAside();

  // An empty charge against the run's quotas.
  Charge SpaceFor(const std::string& run) { return quotas_.For(run); }
  const Quotas& quotas() const { return quotas_; }
  // From now until it is deleted, the pack's length less its holes counts against the run's quotas,
  // unless it counts already.
  void Account(const Id& id, uint64_t length, const std::string& run);
  uint64_t AccountedBytes();
  uint64_t AccountedBytes(const std::set<Id>& ids);

  // For reading. If it is missing: DataLoss, or Unavailable while a disk is not sound.
  absl::StatusOr<std::shared_ptr<File>> Open(const Id& id, Disk::Mode mode);
  // As VolumeSet::Explain does, for a failure to read or write the pack.
  absl::Status Explain(const Id& id, const absl::Status& failure);
  // Drops a range from the page cache.
  void Evict(const Id& id, Range range);
  // For messages.
  std::string NameOf(const Id& id);
  // Whether it is on a sound disk, can be opened, and is not cut short. Fails if that cannot be
  // told for now.
  absl::StatusOr<bool> IsThere(const Id& id, uint64_t length);
  // Changes whenever a pack turns out suspect or cannot be opened, and when a disk comes or goes.
  uint64_t troubles() const { return troubles_ + volumes_.trouble_changes(); }
  // Marks it so, until it is replaced.
  void Suspect(const Pack& pack);

  // Deletes the packs, and the parts of packs, that no hold covers, and waits for those that other
  // threads are deleting. A pack that cannot be deleted is tried again next time. Returns whether
  // there was none such.
  bool Collect();
  // Only these, so that it waits for no other's deletion.
  bool Collect(const std::vector<Id>& ids);
  // Repeats an attempt that finds no room for a moment, since deletions may be owed, or may wait
  // for the scrubber to let go.
  absl::Status WithRoom(const std::function<absl::Status()>& attempt);
  // Likewise, for an attempt that only full disks refuse. So it also has room made, if that can be.
  absl::Status WithDiskRoom(const std::function<absl::Status()>& attempt);
  // It is told how often it has been asked for this attempt, and returns whether it has made any.
  using RoomMaker = std::function<bool(size_t round)>;
  void SetRoomMaker(RoomMaker maker);

 private:
  struct Entry {
    Pack pack;
    VolumeRef volume;         // Null while it is missing.
    std::list<Ranges> holds;  // What each leaves unused.
    Ranges holes;
    uint64_t length = 0;  // Once it is accounted for.
    Charge charge;
    std::weak_ptr<void> writer;  // Until its file is closed.

    void MoveTo(VolumeRef to);
    Ranges UnusedByAll() const;  // It must have a hold.
  };

  PackStore(Disk& disk, Quotas quotas) : disk_(disk), volumes_(disk), quotas_(std::move(quotas)) {}

  // Adds the volumes, and returns the packs that they have brought.
  absl::StatusOr<std::vector<Id>> Scan(const std::vector<std::string>& directories)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // It may be moved meanwhile.
  absl::StatusOr<std::shared_ptr<File>> OpenWhereItIs(const Id& id, Disk::Mode mode);
  absl::Status DropSecondFile(const Entry& entry, const Volume& volume);
  void NoteGarbageWhileLocked(const std::string& prefix) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Id> FilesOn(const std::string& directory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Only its directory is not synced.
  absl::Status WriteSuspectMark(const Volume& volume, const Id& id);
  absl::Status SetAside(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entry& EntryFor(const Id& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Both are null if the pack is missing.
  Entry* FindPresent(const Id& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  VolumeRef VolumeOf(const Id& id);
  PackHold Hold(Entry& entry, Ranges unused) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Until it is dropped, no other thread deletes or replaces the pack's file.
  [[nodiscard]] std::shared_ptr<void> LockFile(const Id& id);
  bool CollectOne(const Id& id);

  Disk& disk_;
  VolumeSet volumes_;
  Quotas quotas_;
  std::function<void(PackHold)> keep_;

  std::atomic<uint64_t> troubles_ = 0;
  absl::Mutex room_mutex_;  // One thread makes room at a time.
  RoomMaker room_maker_ ABSL_GUARDED_BY(room_mutex_);

  absl::Mutex mutex_;
  std::map<Id, Entry> packs_ ABSL_GUARDED_BY(mutex_);
  std::map<Id, VolumeRef> aside_ ABSL_GUARDED_BY(mutex_);
  std::set<Id> released_ ABSL_GUARDED_BY(mutex_);          // Since they were last collected.
  std::set<std::string> garbage_ ABSL_GUARDED_BY(mutex_);  // Prefixes, while a volume is away.
  std::set<Id> locked_files_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_PACK_STORE_H_
