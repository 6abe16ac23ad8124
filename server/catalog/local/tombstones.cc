#include "server/catalog/local/tombstones.h"

#include <algorithm>
#include <utility>

namespace ckptd::server {

void Tombstones::Add(std::string path, const std::string& run_key, const PackHolds& holds) {
  Tombstone added{std::move(path), run_key, {}, {holds.begin(), holds.end()}};
  for (const PackHold& hold : holds) added.packs.push_back(hold->id);
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(added));
}

void Tombstones::Sweep() {
  std::vector<Id> ignored;
  std::list<Tombstone> due = TakeDue(std::nullopt, ignored);
  Remove(std::move(due), packs_.Collect());
}

void Tombstones::SweepRun(const std::string& run_key) {
  std::vector<Id> packs;
  std::list<Tombstone> due = TakeDue(run_key, packs);
  Remove(std::move(due), packs_.Collect(packs));
}

std::list<Tombstones::Tombstone> Tombstones::TakeDue(const std::optional<std::string>& run_key,
                                                     std::vector<Id>& packs) {
  std::list<Tombstone> due;
  const absl::MutexLock lock(&mutex_);
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto at = next++;
    if (run_key && at->run_key != *run_key) continue;
    packs.insert(packs.end(), at->packs.begin(), at->packs.end());
    if (std::ranges::all_of(at->holds, &std::weak_ptr<const Pack>::expired))
      due.splice(due.end(), waiting_, at);
  }
  return due;
}

void Tombstones::Remove(std::list<Tombstone> due, bool collected) {
  // A disk that is away may have some of their packs.
  if (collected && !due.empty() && !keep_all_ && packs_.volumes().CheckAllSound().ok() &&
      packs_.volumes().SyncAll().ok()) {
    due.remove_if([this](const Tombstone& one) { return disk_.Remove(one.path).ok(); });
  }
  const absl::MutexLock lock(&mutex_);
  waiting_.splice(waiting_.end(), due);
}

}  // namespace ckptd::server
