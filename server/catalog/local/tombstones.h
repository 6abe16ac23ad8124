// The files that prove packs to be garbage: the manifest of a removed checkpoint, under another
// name, and the temporary one of a save that never committed. Start-up deletes a pack only with
// such a proof, so each stays until the deletion of its packs is durable.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_TOMBSTONES_H_
#define CKPTD_SERVER_CATALOG_LOCAL_TOMBSTONES_H_

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

// Thread-safe.
class Tombstones {
 public:
  Tombstones(Files& disk, PackStore& packs) : disk_(disk), packs_(packs) {}

  // The file is to go once nobody has a copy of these holds any more.
  void Add(std::string path, const std::string& run_key = "", const PackHolds& holds = {});
  // Deletes the packs that nobody holds, and then the files that are due.
  void Sweep();
  // Only that run's, so that it waits for no other's deletions.
  void SweepRun(const std::string& run_key);
  // From now on, every file stays.
  void KeepAll() { keep_all_ = true; }

 private:
  struct Tombstone {
    std::string path;
    std::string run_key;
    std::vector<Id> packs;
    std::vector<std::weak_ptr<const Pack>> holds;
  };

  // Those that are not due stay, and `packs` gets the ids that all of them name.
  std::list<Tombstone> TakeDue(const std::optional<std::string>& run_key, std::vector<Id>& packs);
  // Puts back those that stay.
  void Remove(std::list<Tombstone> due, bool collected);

  Files& disk_;
  PackStore& packs_;
  std::atomic<bool> keep_all_ = false;
  absl::Mutex mutex_;
  std::list<Tombstone> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_TOMBSTONES_H_
