#include "server/store/packs/read_cache.h"

#include <algorithm>
#include <vector>

#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kUnit = 16 * kMiB;
constexpr uint64_t kPart = kUnit / 16;
constexpr size_t kMaxSeen = 16384;
constexpr uint64_t kCredit = 256 * kMiB;
// After this, the kernel may well have taken the pages back.
constexpr absl::Duration kWarmFor = absl::Minutes(1);

}  // namespace

bool ReadCache::Note(const std::shared_ptr<ReaderState>& reader, const Key& key, Range range) {
  uint16_t parts = 0;
  for (uint64_t part = 0; part < kUnit / kPart; ++part) {
    const uint64_t begin = key.second + part * kPart;
    if (range.begin <= begin && begin + kPart <= range.end) parts |= 1U << part;
  }
  const auto [at, added] = seen_.try_emplace(key);
  Seen& seen = at->second;
  if (const std::shared_ptr<ReaderState> first = seen.first.lock(); first == nullptr) {
    seen = {reader};
  } else if (first != reader && (seen.parts & parts) != 0) {
    first->credit = reader->credit = kCredit;
  }
  seen.parts |= parts;
  if (added) seen_order_.push_back(key);
  if (seen_order_.size() > kMaxSeen) {
    seen_.erase(seen_order_.front());
    seen_order_.pop_front();
  }
  const auto cached = cached_.find(key);
  return cached != cached_.end() && SteadyNow() - cached->second < kWarmFor;
}

Disk::Mode ReadCache::Admit(const std::shared_ptr<ReaderState>& reader, const Id& pack,
                            Range range) {
  if (budget_ < kUnit) return Disk::Mode::kDirect;
  std::vector<Key> evicted;
  {
    const absl::MutexLock lock(&mutex_);
    const uint64_t first = RoundDown(range.begin, kUnit);
    bool warm = true;
    for (uint64_t unit = first; unit < range.end; unit += kUnit) {
      warm = Note(reader, {pack, unit}, range) && warm;
    }
    if (!warm && reader->credit == 0) return Disk::Mode::kDirect;
    reader->credit -= std::min(reader->credit, range.end - range.begin);
    for (Key key(pack, first); key.second < range.end; key.second += kUnit) {
      if (cached_.insert_or_assign(key, SteadyNow()).second) cached_order_.push_back(key);
    }
    for (; cached_order_.size() * kUnit > budget_; cached_order_.pop_front()) {
      cached_.erase(cached_order_.front());
      evicted.push_back(cached_order_.front());
    }
  }
  for (const auto& [id, offset] : evicted) packs_.Evict(id, {offset, offset + kUnit});
  return Disk::Mode::kBuffered;
}

std::shared_ptr<BlockCache> ReadCache::Blocks() {
  // Readers need it only for as long as the last is behind the first.
  constexpr uint64_t kMostBytes = 512 * kMiB;
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<BlockCache> blocks = blocks_.lock();
  if (blocks == nullptr) blocks_ = blocks = BlockCache::Create(std::min(budget_ / 4, kMostBytes));
  return blocks;
}

}  // namespace ckptd::server
