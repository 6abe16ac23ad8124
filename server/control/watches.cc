#include "server/control/watches.h"

#include <algorithm>
#include <utility>

namespace ckptd::server {

void Watches::Add(const v1::WatchRequest& request, Waiter waiter) {
  const absl::Duration wait = std::min(absl::Milliseconds(request.wait_ms()), absl::Minutes(1));
  Keep(request.run(), {{request.cursor(), SteadyNow() + wait, std::move(waiter)}});
}

void Watches::Keep(const std::string& run, std::list<Watch> watches) {
  if (watches.empty()) return;
  {
    const absl::MutexLock lock(&mutex_);
    if (!closed_) return waiting_[run].splice(waiting_[run].end(), watches);
  }
  for (const Watch& watch : watches)
    watch.waiter.answer(absl::UnavailableError("the server is shutting down"));
}

Watches::ByRun Watches::TakeAll() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(waiting_, {});
}

void Watches::Check() {
  for (auto& at : TakeAll()) {
    std::list<Watch>& watches = at.second;
    const absl::Status looked = catalog_.WithSteps(at.first, [&](const Steps& steps) {
      for (Watch& watch : watches) watch.news = NextIn(steps, watch.cursor) != nullptr;
    });
    watches.remove_if([&](const Watch& watch) {
      const bool due =
          !looked.ok() || watch.news || SteadyNow() >= watch.deadline || watch.waiter.cancelled();
      if (due) watch.waiter.answer(looked.ok() ? absl::StatusOr<bool>(watch.news) : looked);
      return due;
    });
    Keep(at.first, std::move(watches));
  }
}

void Watches::Close() {
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  for (auto& [run, watches] : TakeAll()) Keep(run, std::move(watches));
}

}  // namespace ckptd::server
