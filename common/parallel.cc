#include "common/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "common/status.h"

namespace ckptd {

namespace {

absl::Status OnThreads(size_t count, size_t helpers, bool also_here,
                       absl::FunctionRef<absl::Status(size_t index)> work) {
  std::vector<absl::Status> outcomes(count);
  std::atomic<size_t> next = 0;
  const auto take_work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      outcomes[index] = work(index);
      if (!outcomes[index].ok()) next = count;
    }
  };
  std::vector<std::future<void>> threads;
  while (threads.size() < helpers) threads.push_back(std::async(take_work));
  if (also_here) take_work();
  for (std::future<void>& thread : threads) thread.get();
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

}  // namespace

absl::Status InParallel(size_t count, size_t each,
                        absl::FunctionRef<absl::Status(size_t begin, size_t end)> work) {
  constexpr size_t kMostThreads = 8;
  if (count <= each) return count == 0 ? absl::OkStatus() : work(0, count);
  const size_t runs = (count + each - 1) / each;
  const auto threads =
      std::min<size_t>({runs, kMostThreads, std::max(std::thread::hardware_concurrency(), 1U)});
  return OnThreads(runs, threads - 1, true,
                   [&](size_t run) { return work(run * each, std::min(count, (run + 1) * each)); });
}

absl::Status SeveralAtOnce(size_t count, size_t threads,
                           absl::FunctionRef<absl::Status(size_t index)> work) {
  return OnThreads(count, std::min(count, threads), false, work);
}

}  // namespace ckptd
