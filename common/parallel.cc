#include "common/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "common/status.h"

namespace ckptd {

absl::Status InParallel(size_t count, size_t each,
                        absl::FunctionRef<absl::Status(size_t begin, size_t end)> work) {
  constexpr size_t kMostThreads = 8;
  if (count <= each) return count == 0 ? absl::OkStatus() : work(0, count);
  std::vector<absl::Status> outcomes((count + each - 1) / each);
  std::atomic<size_t> next = 0;
  const auto take_runs = [&] {
    for (size_t run = next++; run < outcomes.size(); run = next++) {
      outcomes[run] = work(run * each, std::min(count, (run + 1) * each));
      if (!outcomes[run].ok()) next = outcomes.size();
    }
  };
  const auto threads =
      std::min<size_t>({outcomes.size(), kMostThreads, std::thread::hardware_concurrency()});
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(take_runs));
  take_runs();
  for (std::future<void>& helper : helpers) helper.get();
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

}  // namespace ckptd
