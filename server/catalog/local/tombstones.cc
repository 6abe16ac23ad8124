#include "server/catalog/local/tombstones.h"

#include <algorithm>
#include <utility>

namespace ckptd::server {

void Tombstones::Add(std::string path, const PackHolds& holds) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back({std::move(path), {holds.begin(), holds.end()}});
}

void Tombstones::Sweep() {
  std::list<Tombstone> due;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto at = next++;
      if (std::ranges::all_of(at->holds, &std::weak_ptr<const Pack>::expired)) {
        due.splice(due.end(), waiting_, at);
      }
    }
  }
  if (packs_.Collect() && !due.empty() && !keep_all_ && packs_.volumes().SyncAll().ok()) {
    due.remove_if([this](const Tombstone& one) { return disk_.Remove(one.path).ok(); });
  }
  const absl::MutexLock lock(&mutex_);
  waiting_.splice(waiting_.end(), due);
}

}  // namespace ckptd::server
