#include "client/cli/bench_memory.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "client/cli/command.h"
#include "common/clock.h"
#include "common/id.h"
#include "common/pages.h"
#include "common/random_words.h"

namespace ckptd::cli {

BenchMemory::BenchMemory(const std::string& where, uint64_t size) {
  if (where != "host") {
    absl::StatusOr<std::shared_ptr<std::byte>> gpu = client::AllocateOnGpu(size);
    if (where == "gpu" || !absl::IsUnavailable(gpu.status())) start_ = Must(std::move(gpu));
  }
  if (start_ == nullptr) {
    const auto pages = std::make_shared<Pages>(Must(Pages::Allocate(size)));
    start_ = {pages, pages->bytes().data()};
  }
  region_ = {start_.get(), {.run = size}};
  memory_ = Must(memories_.Find(start_.get())).memory;
}

void BenchMemory::Scramble() { Fill(true); }

BenchMemory::RoundTripTimes BenchMemory::RoundTrip(ckpt::Run& run, uint64_t tensor_bytes,
                                                   const ckpt::Progress& progress) {
  absl::Time start = SteadyNow();
  if (std::exchange(tensor_bytes_, tensor_bytes) != tensor_bytes) {
    state_ = {};
    for (uint64_t at = 0; at < bytes().size(); at += tensor_bytes) {
      const auto length = static_cast<int64_t>(std::min(tensor_bytes, bytes().size() - at));
      state_.Add(absl::StrCat("tensor.", at / tensor_bytes),
                 {.data = &bytes()[at], .dtype = ckpt::DType::kU8, .shape = {length}});
    }
  }
  const absl::Duration describing = SteadyNow() - start;
  Scramble();
  const std::vector<Digest> digests = Digests();
  RoundTripTimes trip;
  start = SteadyNow() - describing;
  trip.saved =
      Must(Must(run.StartSave(0, state_, {.progress = progress, .gpu_budget = 0, .host_budget = 0}))
               .WaitDurable());
  trip.until_durable = SteadyNow() - start;
  Fill(false);
  start = SteadyNow() - describing;
  trip.restored = Must(Must(run.Find(0)).Restore(state_, {.progress = progress}));
  trip.until_restored = SteadyNow() - start;
  if (Digests() != digests) throw Failure(ckpt::Code::kCorrupt, "the restore is wrong");
  Must(run.Remove(0));
  return trip;
}

void BenchMemory::Fill(bool noise) {
  const uint64_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  const auto fill = [&](uint64_t first) {
    const client::MemoryMap::BorrowedQueue queue = Must(memories_.Borrow(*memory_));
    const std::span<std::byte> buffer = Must(queue->Buffer());
    std::ranges::fill(buffer, std::byte{0});
    for (uint64_t at = first * kSlotBytes; at < bytes().size(); at += threads * kSlotBytes) {
      if (noise) FillWithNoise(buffer, RandomSeed());
      Must(queue->CopyIn(buffer.data(), {&region_, at, std::min(kSlotBytes, bytes().size() - at)}));
      Must(queue->Wait());
    }
  };
  std::vector<std::future<void>> fills(threads);
  for (uint64_t i = 0; i < threads; ++i) fills[i] = std::async(std::launch::async, fill, i);
  for (std::future<void>& one : fills) one.get();
}

std::vector<Digest> BenchMemory::Digests() {
  const auto hashing = Must(memory_->StartHashing({client::Span::Whole(region_)}, nullptr));
  const std::span<const Digest> digests =
      Must(hashing->Await(BlockCount(bytes().size()), absl::InfiniteDuration()));
  return {digests.begin(), digests.end()};
}

}  // namespace ckptd::cli
