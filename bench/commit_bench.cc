// How fast a commit handles a large checkpoint's digests. The tensors are zeroes, which take no
// room once they are compressed. Prints the GB of digests for each second from the last byte's
// arrival until the checkpoint is durable.
//
//   commit_bench URL GIB

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "ckpt/ckpt.hpp"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: commit_bench URL GIB\n", stderr);
    return 2;
  }
  constexpr int64_t kTensorBytes = int64_t{64} << 20;
  constexpr double kDigestShare = 16.0 / 65536;
  const int64_t tensors = std::stoll(argv[2]) * 16;
  std::vector<char> zeroes(kTensorBytes + tensors);
  ckpt::State state;
  // Their lengths differ, or they would be stored once.
  for (int64_t at = 0; at < tensors; ++at) {
    state.Add(std::to_string(at),
              {.data = zeroes.data(), .dtype = ckpt::DType::kU8, .shape = {kTensorBytes + at}});
  }
  using Clock = std::chrono::steady_clock;
  std::atomic<Clock::time_point> moved;
  const ckpt::Progress progress = [&, last = uint64_t{0}](uint64_t done,
                                                          uint64_t /*total*/) mutable {
    if (done > last) moved = Clock::now();
    last = done;
    return true;
  };
  // Using a result that failed ends the process with its message.
  ckpt::Run run = *ckpt::Run::Open(argv[1], {.compression = "on"});
  const ckpt::Report report =
      *run.StartSave(1, state, {.progress = progress, .host_budget = 0})->WaitDurable();
  const std::chrono::duration<double> seconds = Clock::now() - moved.load();
  std::printf("%.4f\n", static_cast<double>(report.bytes) * kDigestShare / 1e9 / seconds.count());
  return 0;
}
