// The codec's rates, in GB/s of the caller's bytes: on one core, and on a GPU if there is one.
//
// The bytes are far more than any cache holds. The GPU works on four slots at once, as one link
// has.

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/memory/memory_map.h"
#include "common/clock.h"
#include "common/pages.h"
#include "tests/support/checks.h"
#include "tests/support/floats.h"

namespace ckptd::bench {
namespace {

using test::Must;

void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename Work>
double MedianRate(uint64_t bytes, const Work& work) {
  std::vector<double> rates;
  for (int round = 0; round < 7; ++round) {
    const absl::Time begun = SteadyNow();
    work();
    rates.push_back(static_cast<double>(bytes) / absl::ToDoubleNanoseconds(SteadyNow() - begun));
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

struct Rates {
  double measure;
  double encode;
  double decode;
};

// The stored form is in the first half of `room`, and the floats in the second.
Rates Measure(std::span<std::byte> room, BlockKind kind) {
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(room.data())).memory;
  std::vector<client::MemoryMap::BorrowedQueue> queues(memory.on_host() ? 1 : kSlotsPerLane);
  for (auto& queue : queues) queue = Must(memories.Borrow(memory));
  const uint64_t bytes = room.size() / 2;
  const client::Region floats{&room[bytes], {.run = bytes}};
  const std::span<std::byte> buffer = Must(queues[0]->Buffer());
  std::memcpy(buffer.data(), test::BytesOfKind(kind, kSlotBytes, 1).data(), kSlotBytes);
  for (uint64_t at = 0; at < bytes; at += kSlotBytes)
    Must(queues[0]->CopyIn(buffer.data(), {&floats, at, kSlotBytes}));
  Must(queues[0]->Wait());

  std::vector<BlockForm> forms;
  const double measure = MedianRate(bytes, [&] {
    constexpr uint64_t kAtOnce = client::kMaxMeasuredBlocks * kBlockBytes;
    forms.clear();
    for (client::Span span{&floats, 0, kAtOnce}; span.offset < bytes; span.offset += kAtOnce)
      std::ranges::copy(Must(queues[0]->Measure({&span, 1})), std::back_inserter(forms));
  });
  std::vector<std::vector<PlacedBlock>> slots(1);
  for (uint32_t used = 0, block = 0; block < forms.size(); used += forms[block++].size) {
    if (used + forms[block].size > kSlotBytes) used = slots.emplace_back().size();
    slots.back().push_back({floats.At(block * kBlockBytes), kBlockBytes, used, forms[block]});
  }
  const auto rate = [&](const auto& code) {
    return MedianRate(bytes, [&] {
      for (size_t slot = 0; slot < slots.size(); ++slot)
        Must(code(*queues[slot % queues.size()], slots[slot], &room[slot * kSlotBytes]));
      for (const auto& queue : queues) Must(queue->Wait());
    });
  };
  return {measure,
          rate([](auto& queue, auto& blocks, auto* at) { return queue.Encode(blocks, at); }),
          rate([](auto& queue, auto& blocks, auto* at) { return queue.Decode(at, blocks); })};
}

// A CPU has a target only for decoding.
bool Judge(const char* where, std::span<std::byte> room, double target, bool all_three) {
  bool all_met = true;
  for (const auto& [name, kind] : {std::pair("bf16", BlockKind::kBf16), {"f32", BlockKind::kF32}}) {
    const Rates rates = Measure(room, kind);
    const bool met = (all_three ? std::min({rates.measure, rates.encode, rates.decode})
                                : rates.decode) >= target;
    absl::PrintF("  %s, %s: measure %.1f, encode %.1f, decode %.1f; target >= %g: %s\n", where,
                 name, rates.measure, rates.encode, rates.decode, target, met ? "met" : "MISSED");
    all_met = all_met && met;
  }
  return all_met;
}

}  // namespace
}  // namespace ckptd::bench

int main() try {
  using ckptd::kGiB;
  absl::PrintF("\nThe codec, in GB/s:\n");
  bool met = ckptd::bench::Judge("one core",
                                 ckptd::test::Must(ckptd::Pages::Allocate(kGiB)).bytes(), 5, false);
  if (const auto gpu = ckptd::client::AllocateOnGpu(8 * kGiB); gpu.ok()) {
    met = ckptd::bench::Judge("the GPU", {gpu->get(), 8 * kGiB}, 300, true) && met;
  }
  return met ? 0 : 1;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "codec_bench: %s\n", error.what());
  return 1;
}
