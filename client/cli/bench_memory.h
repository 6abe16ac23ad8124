// The bytes that bench and doctor move: on a GPU or on the host.
#ifndef CKPTD_CLIENT_CLI_BENCH_MEMORY_H_
#define CKPTD_CLIENT_CLI_BENCH_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckpt/ckpt.hpp"
#include "client/memory/memory_map.h"
#include "common/digest.h"

namespace ckptd::cli {

// Its calls throw a Failure.
class BenchMemory {
 public:
  // `where` is "gpu", "host", or empty for a GPU if there is one.
  BenchMemory(const std::string& where, uint64_t size);

  std::span<std::byte> bytes() const { return {start_.get(), region_.pattern.run}; }
  bool on_host() const { return memory_->on_host(); }

  // With bytes that no earlier call gave, and of which no two blocks are equal.
  void Scramble();
  struct RoundTripTimes {
    ckpt::Report saved;
    absl::Duration until_durable;
    ckpt::Report restored;
    absl::Duration until_restored;
  };
  // Saves new bytes in place, as step 0 of the run, restores and compares them, and removes that.
  // The first trip describes the state, which counts towards both of its times.
  RoundTripTimes RoundTrip(ckpt::Run& run, uint64_t tensor_bytes, const ckpt::Progress& progress);

 private:
  std::vector<Digest> Digests();
  void Fill(bool noise);

  std::shared_ptr<std::byte> start_;
  client::Region region_;
  client::MemoryMap memories_;
  client::Memory* memory_;
  ckpt::State state_;
  uint64_t tensor_bytes_ = 0;  // Of its tensors.
};

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_BENCH_MEMORY_H_
