#include "server/catalog/local/retrieval.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/log.h"
#include "common/parallel.h"
#include "server/catalog/steps.h"

namespace ckptd::server {
namespace {

// Readers ask twice a second, and nothing is fetched for those that have gone.
constexpr absl::Duration kReadersSilence = absl::Seconds(10);
// For this long each reader is told of a failure, and nothing is tried.
constexpr absl::Duration kFailureStands = absl::Seconds(2);

}  // namespace

Retrieval::Retrieval(Manifest manifest, Archive& archive, PackStore& packs)
    : manifest_(std::move(manifest)),
      archive_(archive),
      packs_(packs),
      states_(manifest_.root().packs_size()) {
  for (const v1::PackRef& ref : manifest_.root().packs()) holds_.push_back(HoldFor(ref, packs));
}

Retrieval::~Retrieval() {
  const absl::MutexLock lock(&mutex_);
  wanted_at_ = absl::InfinitePast();
}

bool Retrieval::HasPack(uint32_t pack) const {
  return states_[pack] == State::kReady && holds_[pack]->present && !holds_[pack]->suspect;
}

bool Retrieval::IsReady(uint32_t pack) {
  const absl::MutexLock lock(&mutex_);
  return pack < states_.size() && states_[pack] == State::kReady;
}

bool Retrieval::IsWhole() {
  const absl::MutexLock lock(&mutex_);
  for (uint32_t pack = 0; pack < states_.size(); ++pack) {
    if (!HasPack(pack)) return false;
  }
  return wanted_at_ != absl::InfinitePast();
}

bool Retrieval::IsWorking() {
  const absl::MutexLock lock(&mutex_);
  return working_;
}

bool Retrieval::IsSpare() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::count(states_, State::kReady) == 0 ||
         SteadyNow() - wanted_at_ > absl::Hours(1);
}

absl::StatusOr<uint64_t> Retrieval::Want(std::span<const uint32_t> packs) {
  const absl::MutexLock lock(&mutex_);
  wanted_at_ = SteadyNow();
  std::vector<uint32_t> lacking;
  uint64_t left = 0;
  for (const uint32_t pack : packs) {
    if (pack >= states_.size())
      return Error(Code::kInvalidArgument, "the manifest has no pack ", pack);
    if (HasPack(pack)) continue;
    lacking.push_back(pack);
    left += std::max<uint64_t>(manifest_.root().packs(static_cast<int>(pack)).length(), 1);
  }
  if (left == 0) return 0;
  if (wanted_at_ < next_try_) return failure_;
  for (const uint32_t pack : lacking) states_[pack] = State::kWanted;
  if (!std::exchange(working_, true)) worker_ = std::jthread([this] { Work(); });
  // Until bytes come, an archive that was unavailable is taken to be so still.
  if (absl::IsUnavailable(failure_)) return failure_;
  return left;
}

absl::Status Retrieval::NoteBytes(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (bytes > 0) failure_ = absl::OkStatus();
  return SteadyNow() - wanted_at_ > kReadersSilence ? absl::CancelledError() : absl::OkStatus();
}

absl::Status Retrieval::Bring(uint32_t index, const PackContents& pack) {
  const Fetched fetched = std::bind_front(&Retrieval::NoteBytes, this);
  ASSIGN_OR_RETURN(const bool here,
                   HasContents(packs_, pack, [&](uint64_t /*bytes*/) { return fetched(0); }));
  if (!here) RETURN_IF_ERROR(archive_.FetchPack(pack, packs_, fetched).status());
  packs_.Account(pack.id, pack.length, manifest_.root().summary().run());
  const absl::MutexLock lock(&mutex_);
  states_[index] = State::kReady;
  return absl::OkStatus();
}

void Retrieval::Work() {
  for (absl::Status status; true;) {
    std::vector<uint32_t> batch;
    {
      const absl::MutexLock lock(&mutex_);
      if (!status.ok()) std::ranges::replace(states_, State::kWanted, State::kAbsent);
      if (!status.ok() && !absl::IsCancelled(status)) {
        const v1::Summary& summary = manifest_.root().summary();
        if (std::exchange(failure_, status) != status) {
          Log(Level::kWarning, "cannot bring back ", Label(summary.run(), summary.step()), ": ",
              status.message());
        }
        next_try_ = SteadyNow() + kFailureStands;
      }
      for (uint32_t pack = 0; pack < states_.size() && batch.size() < kPacksInABatch; ++pack) {
        if (states_[pack] == State::kWanted) batch.push_back(pack);
      }
      working_ = !batch.empty();
      if (!working_) return;
    }
    const absl::StatusOr<std::vector<PackContents>> contents = ContentsOf(manifest_, batch);
    status = contents.status();
    if (!status.ok()) continue;
    status = SeveralAtOnce(batch.size(), kArchiveTransfers,
                           [&](size_t at) { return Bring(batch[at], (*contents)[at]); });
  }
}

}  // namespace ckptd::server
