#include "client/cli/bench_memory.h"

#include <algorithm>
#include <future>
#include <thread>

#include "client/cli/command.h"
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
void BenchMemory::Clear() { Fill(false); }

void BenchMemory::Fill(bool noise) {
  const uint64_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  const auto fill = [&](uint64_t first) {
    const client::MemoryMap::BorrowedQueue queue = Must(memories_.Borrow(*memory_));
    const std::span<std::byte> buffer = Must(queue->Buffer());
    std::ranges::fill(buffer, std::byte{0});
    for (uint64_t at = first * kSlotBytes; at < bytes().size(); at += threads * kSlotBytes) {
      if (noise) FillWithNoise(buffer, Hash(Id::Random().Bytes()).low);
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
