#include "client/run/put_stream.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::client {
namespace {

// With less, the time is mostly that of making the links.
constexpr uint64_t kBytesToTime = 128 * kMiB;
constexpr absl::Duration kTimeToJudge = absl::Milliseconds(25);
constexpr absl::Duration kTimeToConnect = absl::Milliseconds(500);

double PerSecond(uint64_t bytes, absl::Duration time) {
  return static_cast<double>(bytes) / absl::ToDoubleSeconds(time);
}

}  // namespace

PutStream::PutStream(std::unique_ptr<Transfer> transfer, Pace& pace)
    : transfer_(std::move(transfer)), pace_(pace) {
  transfer_->OnDone([this](const Batch& batch) { Done(batch); });
}

absl::Status PutStream::Push(Batch batch) {
  if (pushed_ == 0) first_push_ = SteadyNow();
  pushed_ += batch.bytes;
  return transfer_->Push(std::move(batch));
}

void PutStream::Done(const Batch& batch) {
  const absl::Time now = SteadyNow();
  first_done_ = std::min(first_done_, now);
  done_ += batch.bytes;
  done_on_links_ += batch.link_bytes;
  if (done_ < kBytesToTime) return;
  pace_.bytes_stored = PerSecond(done_, now - first_push_);
  pace_.bytes_on_links = PerSecond(done_on_links_, now - first_push_);
  pace_.bytes_on_each_link = PerSecond(done_on_links_ / transfer_->links(), now - first_push_);
}

std::optional<double> PutStream::rate(absl::Duration patience) const {
  const absl::Duration taken = SteadyNow() - std::min(first_done_, first_push_ + kTimeToConnect);
  if (taken >= std::max(kTimeToJudge, patience))
    return PerSecond(std::max(done_, kSlotBytes), taken);
  return remembered_ > 0 ? std::optional(remembered_) : std::nullopt;
}

}  // namespace ckptd::client
