// Many ranks save many small tensors, as threads. Prints the seconds from the first call until the
// checkpoint is durable.
//
//   ranks_bench URL RANKS TENSORS [KIB_EACH [TRANSPORT]]

#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/ckpt.hpp"

namespace {

void RunRank(const std::string& url, const ckpt::RunOptions& options, int64_t tensors,
             int64_t words_each, std::barrier<>& ready) {
  std::vector<uint64_t> words((tensors / options.world_size + 1) * words_each);
  std::ranges::generate(words, std::mt19937_64(std::random_device()()));
  ckpt::State state;
  for (int64_t i = options.rank; i < tensors; i += options.world_size) {
    state.Add("model/layers." + std::to_string(i / 1000) + ".experts." + std::to_string(i % 1000),
              {.data = &words[i / options.world_size * words_each],
               .dtype = ckpt::DType::kU64,
               .shape = {words_each}});
  }
  // Using a result that failed ends the process with its message.
  ckpt::Run run = *ckpt::Run::Open(url, options);
  ready.arrive_and_wait();
  *run.StartSave(1, state)->WaitDurable();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4 || argc > 6) {
    std::fputs("usage: ranks_bench URL RANKS TENSORS [KIB_EACH [TRANSPORT]]\n", stderr);
    return 2;
  }
  ckpt::RunOptions options{.world_size = std::stoi(argv[2]), .attempt = ckpt::NewAttempt()};
  const int64_t tensors = std::stoll(argv[3]);
  const int64_t words_each = 128 * (argc > 4 ? std::stoll(argv[4]) : 1);
  if (argc > 5) options.transport = argv[5];
  std::barrier ready(options.world_size + 1);
  std::vector<std::jthread> ranks;
  for (; options.rank < options.world_size; ++options.rank) {
    ranks.emplace_back(RunRank, argv[1], options, tensors, words_each, std::ref(ready));
  }
  ready.arrive_and_wait();
  const auto start = std::chrono::steady_clock::now();
  ranks.clear();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (std::cmp_not_equal(ckpt::Run::Open(argv[1])->Find()->info().tensors, tensors)) return 1;
  std::printf("%.3f\n", seconds.count());
  return 0;
}
