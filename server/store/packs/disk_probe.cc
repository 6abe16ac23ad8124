#include "server/store/packs/disk_probe.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/random_words.h"
#include "server/store/packs/pack_ids.h"
#include "server/store/packs/pack_writer.h"

namespace ckptd::server {
namespace {

constexpr size_t kThreads = 16;

// Calls `move` for up to `slots` slots, from several threads. Returns for how many it did.
absl::StatusOr<size_t> InParallel(
    const Pages& buffers, size_t slots, absl::Duration limit, const std::function<bool()>& wanted,
    const std::function<absl::Status(size_t slot, std::span<std::byte> buffer)>& move) {
  const absl::Time deadline = SteadyNow() + limit;
  std::atomic<size_t> next = 0;
  const auto work = [&](std::span<std::byte> buffer) {
    do {
      const size_t slot = next++;
      if (slot >= slots) break;
      RETURN_IF_ERROR(move(slot, buffer));
    } while (SteadyNow() < deadline && wanted());
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> threads(kThreads);
  for (size_t i = 0; i < kThreads; ++i) {
    threads[i] =
        std::async(std::launch::async, work, buffers.bytes().subspan(i * kSlotBytes, kSlotBytes));
  }
  absl::Status status;
  for (std::future<absl::Status>& thread : threads) status.Update(thread.get());
  RETURN_IF_ERROR(status);
  return std::min(next.load(), slots);
}

double RateSince(absl::Time start, size_t slots) {
  return static_cast<double>(slots * kSlotBytes) / absl::ToDoubleSeconds(SteadyNow() - start);
}

}  // namespace

absl::StatusOr<DiskRates> MeasureDisks(PackStore& packs, uint64_t bytes, absl::Duration limit,
                                       const std::function<bool()>& wanted) {
  const absl::Cleanup collect = [&packs] { packs.Collect(); };
  ASSIGN_OR_RETURN(const Pages buffers, Pages::Allocate(kThreads * kSlotBytes));
  FillWithNoise(buffers.bytes(), bytes);
  ASSIGN_OR_RETURN(const uint64_t free, packs.volumes().LeastFreeBytes());
  const size_t slots = std::max<size_t>(std::min(bytes, free / 2) / kSlotBytes, 1);
  PackWriter writer(packs, [] { return NewPackIdFor(kScratchSave); });
  std::vector<PackLocation> places;
  absl::Mutex mutex;
  const auto write = [&](size_t slot, std::span<std::byte> buffer) {
    PackLocation location;
    {
      const absl::MutexLock lock(&mutex);
      ASSIGN_OR_RETURN(location, writer.Allocate(kSlotBytes, (slots - slot - 1) * kSlotBytes));
      places.push_back(location);
    }
    return location.file->Write(location.offset, buffer);
  };
  const auto read = [&](size_t slot, std::span<std::byte> buffer) {
    return places[slot].file->Read(places[slot].offset, buffer);
  };

  absl::Time start = SteadyNow();
  ASSIGN_OR_RETURN(const size_t written, InParallel(buffers, slots, limit, wanted, write));
  RETURN_IF_ERROR(writer.Finish().status());
  const double write_rate = RateSince(start, written);
  start = SteadyNow();
  ASSIGN_OR_RETURN(const size_t read_back, InParallel(buffers, written, limit, wanted, read));
  return DiskRates{write_rate, RateSince(start, read_back)};
}

}  // namespace ckptd::server
