#include "server/store/packs/block_cache.h"

#include "common/limits.h"

namespace ckptd::server {

void BlockCache::Block::Filled(bool sound) {
  state_ = sound ? State::kSound : State::kUnsound;
  state_.notify_all();
}

bool BlockCache::Block::AwaitSound() const {
  state_.wait(State::kFilling);
  return state_ == State::kSound;
}

std::shared_ptr<BlockCache> BlockCache::Create(uint64_t bytes) {
  if (bytes < kLaneBytes) return nullptr;
  absl::StatusOr<Pages> pages = Pages::Allocate(bytes);
  return std::shared_ptr<BlockCache>(pages.ok() ? new BlockCache(*std::move(pages)) : nullptr);
}

BlockCache::BlockCache(Pages pages) : pages_(std::move(pages)) {
  const uint64_t share = RoundDown(pages_.bytes().size() / sections_.size(), kBlockBytes);
  for (size_t index = 0; index < sections_.size(); ++index) {
    Section& section = sections_[index];
    section.memory = pages_.bytes().subspan(index * share, share);
    const absl::MutexLock lock(&section.mutex);
    section.frames.resize(share / kBlockBytes);
  }
}

std::shared_ptr<BlockCache::Block> BlockCache::Find(const Key& key) {
  Section& section = SectionOf(key);
  const absl::MutexLock lock(&section.mutex);
  const auto found = section.blocks.find(key);
  const bool sound =
      found != section.blocks.end() && !found->second->filling() && found->second->AwaitSound();
  return sound ? found->second : nullptr;
}

BlockCache::Claim BlockCache::FindOrClaim(const Key& key) {
  Section& section = SectionOf(key);
  const absl::MutexLock lock(&section.mutex);
  if (const auto found = section.blocks.find(key); found != section.blocks.end())
    return {found->second};
  const size_t frame = section.next++ % section.frames.size();
  if (const std::optional<Key>& oldest = section.frames[frame]) {
    const auto at = section.blocks.find(*oldest);
    if (at->second.use_count() > 1) return {};
    section.blocks.erase(at);
  }
  section.frames[frame] = key;
  const std::span<std::byte> bytes = section.memory.subspan(frame * kBlockBytes, kBlockBytes);
  return {section.blocks[key] = std::make_shared<Block>(bytes), true};
}

}  // namespace ckptd::server
