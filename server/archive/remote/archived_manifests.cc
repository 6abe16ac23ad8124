#include "server/archive/remote/archived_manifests.h"

#include <chrono>
#include <utility>

#include "common/clock.h"
#include "server/catalog/steps.h"

namespace ckptd::server {
namespace {

template <typename Future>
bool IsDoneWithin(const Future& future, int milliseconds) {
  return future.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
}

}  // namespace

absl::StatusOr<Manifest> ArchivedManifests::Open(const v1::Summary& summary) {
  const std::string label = Label(summary.run(), summary.step());
  if (archive_ == nullptr)
    return Error(Code::kUnavailable, label, " is only in the archive; start ckptd with --archive");
  absl::ReleasableMutexLock lock(&mutex_);
  Fetch& fetch = fetches_[summary.id()];
  fetch.asked = SteadyNow();
  const bool first = !fetch.outcome.valid() && fetch.last_failure.ok();
  if (!fetch.outcome.valid()) {
    fetch.outcome = std::async(std::launch::async, [this, summary]() -> absl::StatusOr<Manifest> {
      ASSIGN_OR_RETURN(std::shared_ptr<File> file, ScratchFileIn(directory_));
      return archive_->FetchManifest(summary, std::move(file), [this] {
        return closing_ ? absl::CancelledError("the server is stopping") : absl::OkStatus();
      });
    });
  }
  const std::shared_future<absl::StatusOr<Manifest>> outcome = fetch.outcome;
  absl::Status last = fetch.last_failure;
  lock.Release();

  if (!IsDoneWithin(outcome, first ? 500 : 0)) {
    if (absl::IsUnavailable(last)) return last;
    return Error(Code::kUnavailable, "the archive ", archive_->name(),
                 " has not sent the manifest of ", label, " yet");
  }
  const absl::Status& status = outcome.get().status();
  if (status.ok()) return outcome.get();
  const absl::MutexLock noting(&mutex_);
  if (Fetch& now = fetches_[summary.id()]; now.outcome.valid() && IsDoneWithin(now.outcome, 0))
    now = {.last_failure = status, .asked = SteadyNow()};
  return absl::IsCancelled(status) ? absl::UnavailableError(status.message()) : status;
}

void ArchivedManifests::Tidy() {
  const absl::MutexLock lock(&mutex_);
  std::erase_if(fetches_, [](const auto& at) {
    const Fetch& fetch = at.second;
    return SteadyNow() - fetch.asked > absl::Seconds(10) &&
           (!fetch.outcome.valid() || IsDoneWithin(fetch.outcome, 0));
  });
}

}  // namespace ckptd::server
