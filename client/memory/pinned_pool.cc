#include "client/memory/pinned_pool.h"

#include <glob.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/string_view.h"
#include "common/memory_limit.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr size_t kChunksAtOnce = 4;

// Into how many shares like this process's the host is divided: by its ranks, or by its GPUs, whose
// jobs may know nothing of each other.
double CountSharers(size_t own_gpus) {
  glob_t devices{};
  glob("/dev/nvidia[0-9]*", GLOB_NOSORT, nullptr, &devices);
  double sharers =
      std::max(1.0, static_cast<double>(devices.gl_pathc) / static_cast<double>(own_gpus));
  globfree(&devices);
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"}) {
    if (int ranks = 0; absl::SimpleAtoi(absl::NullSafeStringView(std::getenv(name)), &ranks))
      sharers = std::max<double>(sharers, ranks);
  }
  return sharers;
}

}  // namespace

size_t PinnedPool::Allowance(size_t gpus) {
  const uint64_t holds = (ready_.size() + coming_.size()) * kChunkBytes;
  const size_t chunks = SafeShare(FreeMemory(), holds, CountSharers(gpus)) / kChunkBytes;
  if (holds > chunks * kChunkBytes) coming_.clear();
  while (ready_.size() > chunks) ready_.pop_back();
  return chunks;
}

absl::StatusOr<std::span<std::byte>> PinnedPool::Chunk(size_t index, size_t count, Memory& gpu) {
  if (index < ready_.size()) return ready_[index].pages.bytes();
  while (coming_.size() < kChunksAtOnce && ready_.size() + coming_.size() < count) {
    coming_.push_back(std::async(std::launch::async, [&gpu]() -> absl::StatusOr<Pinned> {
      ASSIGN_OR_RETURN(Pages pages, Pages::Allocate(kChunkBytes));
      // Here, since the job's calls to the driver may have to wait while that pins them.
      for (uint64_t at = 0; at < kChunkBytes; at += kDiskAlignment)
        pages.bytes()[at] = std::byte{0};
      ASSIGN_OR_RETURN(std::shared_ptr<void> pin, gpu.Pin(pages.bytes()));
      return Pinned{std::move(pages), std::move(pin)};
    }));
  }
  if (coming_.front().wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    return std::span<std::byte>();
  absl::StatusOr<Pinned> pinned = coming_.front().get();
  coming_.pop_front();
  RETURN_IF_ERROR(pinned.status());
  return ready_.emplace_back(*std::move(pinned)).pages.bytes();
}

}  // namespace ckptd::client
