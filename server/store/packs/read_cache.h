// Sharing disk reads among readers of the same bytes.
//
// A reader that is alone, or has its own part of a checkpoint, is fastest with O_DIRECT. Once two
// are seen to ask for the same bytes, both go through the kernel's page cache for as long as that
// keeps happening. The kernel joins their reads, and this bounds how much it keeps.
#ifndef CKPTD_SERVER_STORE_PACKS_READ_CACHE_H_
#define CKPTD_SERVER_STORE_PACKS_READ_CACHE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/store/disk/disk.h"
#include "server/store/packs/block_cache.h"
#include "server/store/packs/pack_store.h"

namespace ckptd::server {

// Thread-safe.
class ReadCache {
 public:
  // One reader.
  struct ReaderState {
    uint64_t credit = 0;  // How much more it reads through the cache. Guarded by the cache.
  };

  ReadCache(PackStore& packs, uint64_t budget) : packs_(packs), budget_(budget) {}

  // Notes a read that is about to be made, and returns how to make it.
  Disk::Mode Admit(const std::shared_ptr<ReaderState>& reader, const Id& pack, Range range);
  // The one cache of checked blocks, which lasts while some reader has it. It may be null.
  std::shared_ptr<BlockCache> Blocks();

 private:
  using Key = std::pair<Id, uint64_t>;  // A pack, and the offset of a unit in it.
  struct Seen {
    std::weak_ptr<ReaderState> first;
    uint16_t parts = 0;  // A bit for each sixteenth that was read whole.
  };

  // Returns whether the unit is worth reading through the cache, whoever asks.
  bool Note(const std::shared_ptr<ReaderState>& reader, const Key& key, Range range)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  PackStore& packs_;
  const uint64_t budget_;
  absl::Mutex mutex_;
  std::map<Key, Seen> seen_ ABSL_GUARDED_BY(mutex_);
  std::deque<Key> seen_order_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, absl::Time> cached_ ABSL_GUARDED_BY(mutex_);  // When it was last wanted.
  std::deque<Key> cached_order_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<BlockCache> blocks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_READ_CACHE_H_
