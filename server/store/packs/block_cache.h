// Blocks that one reader has decoded and checked, for others that want other bytes of the same.
#ifndef CKPTD_SERVER_STORE_PACKS_BLOCK_CACHE_H_
#define CKPTD_SERVER_STORE_PACKS_BLOCK_CACHE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/pages.h"

namespace ckptd::server {

// The oldest block that nobody uses makes room. It must outlive its blocks. Thread-safe.
class BlockCache {
 public:
  struct Key {
    Id pack;
    uint64_t offset;
    Digest digest;

    bool operator==(const Key&) const = default;
    template <typename State>
    friend State AbslHashValue(State state, const Key& key) {
      return State::combine(std::move(state), key.pack.bytes, key.offset);
    }
  };

  class Block {
   public:
    explicit Block(std::span<std::byte> bytes) : bytes_(bytes) {}

    std::span<std::byte> bytes() const { return bytes_; }
    // Whoever has claimed it must call this, and must wait for no other block before.
    void Filled(bool sound);
    bool filling() const { return state_ == State::kFilling; }
    // Waits until it is filled.
    bool AwaitSound() const;

   private:
    enum class State { kFilling, kSound, kUnsound };

    const std::span<std::byte> bytes_;
    std::atomic<State> state_ = State::kFilling;
  };

  struct Claim {
    std::shared_ptr<Block> block;  // Null if there is no room.
    bool mine = false;             // To fill.
  };

  // Null if that is too little, or cannot be had.
  static std::shared_ptr<BlockCache> Create(uint64_t bytes);

  // Null unless it is there, and sound.
  std::shared_ptr<Block> Find(const Key& key);
  Claim FindOrClaim(const Key& key);

 private:
  // Each has a lock of its own.
  struct Section {
    absl::Mutex mutex;
    absl::flat_hash_map<Key, std::shared_ptr<Block>> blocks ABSL_GUARDED_BY(mutex);
    std::vector<std::optional<Key>> frames ABSL_GUARDED_BY(mutex);
    size_t next ABSL_GUARDED_BY(mutex) = 0;
    std::span<std::byte> memory;
  };

  explicit BlockCache(Pages pages);
  Section& SectionOf(const Key& key) { return sections_[key.digest.low % sections_.size()]; }

  const Pages pages_;
  std::array<Section, 16> sections_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_BLOCK_CACHE_H_
