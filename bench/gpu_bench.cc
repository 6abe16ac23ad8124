// Measures the GPU paths, and prints one JSON object.
//
//   gpu_bench hash                    the hash kernel, from the call until its digests are here
//   gpu_bench save URL GIB SEED       a durable save of random tensors, the first 5/16 of the whole
//   gpu_bench restore URL GIB SEED    a restore of them, checked word by word

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/gpu_random.h"
#include "ckpt/ckpt.hpp"
#include "client/memory/memory_map.h"
#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::bench {
namespace {

void Must(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

template <template <typename> typename Result, typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

// Freed when the process ends.
std::span<uint64_t> Allocate(uint64_t bytes) {
  void* memory = nullptr;
  Must(cudaMalloc(&memory, bytes));
  Must(cudaMemset(memory, 0, bytes));
  return {static_cast<uint64_t*>(memory), bytes / sizeof(uint64_t)};
}

// VmRSS is the resident memory now, and VmHWM the most there has been.
double ResidentMiB(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ":")) return std::stod(line.substr(field.size() + 1)) / 1024;
  }
  throw std::runtime_error("/proc/self/status has no " + field);
}

double HashRate(std::byte* start, uint64_t bytes) {
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(start)).memory;
  const client::Region region{start, {.run = bytes}};
  std::vector<double> rates;
  for (int round = 0; round < 11; ++round) {
    const absl::Time begun = SteadyNow();
    const auto hashing = Must(memory.StartHashing({client::Span::Whole(region)}, nullptr));
    Must(hashing->Await(BlockCount(bytes), absl::InfiniteDuration()));
    rates.push_back(static_cast<double>(bytes) / absl::ToDoubleNanoseconds(SteadyNow() - begun));
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

void MeasureHash() {
  const std::span<uint64_t> words = Allocate(8 * kGiB);
  FillRandom(words.data(), words.size(), 1);
  cudaDeviceProp device{};
  Must(cudaGetDeviceProperties(&device, 0));
  auto* start = reinterpret_cast<std::byte*>(words.data());
  absl::PrintF("{\"gpu\": \"%s\", \"gb_per_s\": %.0f, \"unaligned_gb_per_s\": %.0f}\n",
               static_cast<const char*>(device.name), HashRate(start, words.size_bytes()),
               HashRate(start + 1, words.size_bytes() - 1));
}

void MeasureTransfer(bool save, const std::string& url, uint64_t total, uint64_t seed) {
  std::vector<std::span<uint64_t>> tensors;
  ckpt::State state;
  for (uint64_t left = total; left > 0; left -= tensors.back().size_bytes()) {
    const std::span<uint64_t> words = Allocate(
        tensors.empty() ? total / 16 * 5 : std::min(left, (4 * kMiB) << tensors.size() % 7));
    if (save) FillRandom(words.data(), words.size(), seed << 32 | tensors.size());
    state.Add("tensor." + std::to_string(tensors.size()),
              {.data = words.data(),
               .dtype = ckpt::DType::kBF16,
               .shape = {static_cast<int64_t>(words.size_bytes() / 2)}});
    tensors.push_back(words);
  }
  Must(cudaDeviceSynchronize());

  const double before = ResidentMiB("VmRSS");
  ckpt::Run run = Must(ckpt::Run::Open(url));
  const ckpt::Report report = save ? Must(Must(run.StartSave(ckpt::kNext, state)).WaitDurable())
                                   : Must(Must(run.Find()).Restore(state));
  const double growth = ResidentMiB("VmHWM") - before;

  auto* flag = reinterpret_cast<unsigned*>(Allocate(sizeof(uint64_t)).data());
  for (size_t i = 0; i < tensors.size(); ++i) {
    FlagWrong(tensors[i].data(), tensors[i].size(), seed << 32 | i, flag);
  }
  unsigned wrong = 0;
  Must(cudaMemcpy(&wrong, flag, sizeof(wrong), cudaMemcpyDeviceToHost));
  if (wrong != 0) throw std::runtime_error("the tensors are not what was saved");
  absl::PrintF(
      "{\"bytes_sent\": %d, \"tensors\": %d, \"gb_per_s\": %.3f, \"host_growth_mib\": %.0f}\n",
      report.bytes_sent, tensors.size(), static_cast<double>(report.bytes) / report.seconds / 1e9,
      growth);
}

}  // namespace
}  // namespace ckptd::bench

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  if (argc == 2 && words[1] == "hash") {
    ckptd::bench::MeasureHash();
  } else if (argc == 5 && (words[1] == "save" || words[1] == "restore")) {
    ckptd::bench::MeasureTransfer(words[1] == "save", words[2], std::stoull(words[3]) * ckptd::kGiB,
                                  std::stoull(words[4]));
  } else {
    throw std::runtime_error("usage: gpu_bench hash | save URL GIB SEED | restore URL GIB SEED");
  }
  return 0;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "gpu_bench: %s\n", error.what());
  return 1;
}
