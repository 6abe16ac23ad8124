#include "client/memory/cuda/spare_memory.h"

#include <algorithm>
#include <bit>

#include "common/clock.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr absl::Duration kWatchFor = absl::Seconds(30);
constexpr absl::Duration kWatchEvery = absl::Milliseconds(5);

}  // namespace

SpareMemory::~SpareMemory() {
  const absl::MutexLock lock(&mutex_);
  closing_ = true;
}

SpareMemory::Usage SpareMemory::Measure() {
  const CurrentContext current(gpu_);
  size_t free = 0;
  size_t total = 0;
  if (gpu_.cu.cuMemGetInfo(&free, &total) != CUDA_SUCCESS) return {};
  cuuint64_t ours = 0;
  if (pool_ != nullptr) {
    gpu_.cu.cuMemPoolGetAttribute(pool_.get(), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &ours);
  }
  for (const auto& [memory, bytes] : plain_) ours += bytes;
  const Usage usage{total, total - std::min<uint64_t>(total, free + ours)};
  peak_ = std::max(peak_, usage.by_others);
  return usage;
}

void SpareMemory::Watch() {
  const auto wanted = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closing_ || watch_until_ != absl::InfinitePast();
  };
  const absl::MutexLock lock(&mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&closing_), kWatchEvery)) {
    Measure();
    if (SteadyNow() > watch_until_) watch_until_ = absl::InfinitePast();
    mutex_.Await(absl::Condition(&wanted));
  }
}

uint64_t SpareMemory::Available(std::optional<uint64_t> headroom) {
  const absl::MutexLock lock(&mutex_);
  const Usage usage = Measure();
  if (!headroom) {
    watch_until_ = SteadyNow() + kWatchFor;
    if (!watcher_.joinable()) {
      watcher_ = std::jthread([this] { Watch(); });
      return 0;
    }
  }
  const uint64_t needed = headroom ? usage.by_others + *headroom : peak_;
  const uint64_t unused = usage.total - std::min(usage.total, needed);
  // A later step may need more than any so far.
  const uint64_t spare = unused - std::min(unused, std::max(usage.total / 10, unused / 4));
  if (pool_ != nullptr) gpu_.cu.cuMemPoolTrimTo(pool_.get(), spare);
  return spare;
}

absl::Status SpareMemory::MakePool() {
  const Driver& cu = gpu_.cu;
  CUstream stream = nullptr;
  RETURN_IF_ERROR(
      cu.Check(cu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream"));
  stream_ = Own(gpu_, stream, cu.cuStreamDestroy);
  CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_}};
#if CUDA_VERSION >= 13040
  // On some GPUs, a NIC cannot reach the pool without it. An older driver wants the byte to be 0.
  int version = 0;
  cu.cuDriverGetVersion(&version);
  properties.gpuDirectRDMACapable = version >= 13040 ? 1 : 0;
#endif
  CUmemoryPool pool = nullptr;
  RETURN_IF_ERROR(cu.Check(cu.cuMemPoolCreate(&pool, &properties), "make a memory pool"));
  pool_ = Own(gpu_, pool, cu.cuMemPoolDestroy);
  cuuint64_t keep = UINT64_MAX;
  return cu.Check(cu.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep),
                  "set up a memory pool");
}

absl::StatusOr<std::byte*> SpareMemory::Borrow(uint64_t bytes, CUstream stream) {
  const absl::MutexLock lock(&mutex_);
  absl::Status status = pool_ == nullptr ? MakePool() : absl::OkStatus();
  CUdeviceptr memory = 0;
  if (status.ok()) {
    status = gpu_.cu.Check(gpu_.cu.cuMemAllocFromPoolAsync(&memory, bytes, pool_.get(), stream),
                           "allocate room for a copy");
  }
  if (!status.ok()) return absl::ResourceExhaustedError(status.message());
  return std::bit_cast<std::byte*>(memory);
}

absl::StatusOr<std::byte*> SpareMemory::BorrowPlain(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  CUdeviceptr memory = 0;
  const absl::Status status =
      gpu_.cu.Check(gpu_.cu.cuMemAlloc(&memory, bytes), "allocate room for a copy");
  if (!status.ok()) return absl::ResourceExhaustedError(status.message());
  return plain_.emplace(std::bit_cast<std::byte*>(memory), bytes).first->first;
}

void SpareMemory::GiveBack(std::byte* memory, const StreamEvent* used) {
  if (used == nullptr) return;  // The context has failed.
  const CurrentContext current(gpu_);
  absl::ReleasableMutexLock lock(&mutex_);
  if (plain_.erase(memory) > 0) {
    lock.Release();
    used->Await(absl::InfiniteDuration()).IgnoreError();
    gpu_.cu.cuMemFree(AsDevice(memory));
    return;
  }
  gpu_.cu.cuStreamWaitEvent(stream_.get(), used->event(), 0);
  gpu_.cu.cuMemFreeAsync(AsDevice(memory), stream_.get());
  // The driver takes back only memory whose free it has seen finish.
  if (const absl::StatusOr<StreamEvent> freed = StreamEvent::Record(gpu_, stream_.get());
      freed.ok() && freed->Await(absl::Milliseconds(100)).value_or(false)) {
    gpu_.cu.cuStreamSynchronize(stream_.get());
  }
}

}  // namespace ckptd::client
