#include <atomic>
#include <bit>
#include <utility>

#include "client/memory/difference_coder.h"
#include "client/memory/memory.h"
#include "client/memory/patch_target.h"
#include "common/codec/differences.h"
#include "common/pages.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

Runs<Pattern::Axis> RunsOf(const std::byte* base, const Pattern& pattern) {
  return {std::bit_cast<uint64_t>(base) + pattern.start, pattern.run, pattern.axes.data(),
          static_cast<uint32_t>(pattern.axes.size())};
}

class HostDifferenceCoder final : public DifferenceCoder {
 public:
  explicit HostDifferenceCoder(Memory& host) : host_(host) {}

  absl::StatusOr<std::shared_ptr<std::byte>> BorrowRoom(uint64_t bytes) override {
    absl::StatusOr<Pages> pages = Pages::Allocate(bytes);
    if (!pages.ok()) return absl::ResourceExhaustedError(pages.status().message());
    const auto kept = std::make_shared<Pages>(*std::move(pages));
    return std::shared_ptr<std::byte>(kept, kept->bytes().data());
  }

  absl::StatusOr<std::vector<Digest>> Hash(std::span<const Span> spans) override {
    ASSIGN_OR_RETURN(const std::unique_ptr<Hashing> hashing,
                     host_.StartHashing({spans.begin(), spans.end()}, nullptr));
    ASSIGN_OR_RETURN(const std::span<const Digest> digests,
                     hashing->Await(CountBlocks(spans), absl::InfiniteDuration()));
    return std::vector(digests.begin(), digests.end());
  }

  absl::StatusOr<std::vector<RecordEntry>> Count(std::span<const SegmentPair> pairs) override {
    std::vector<uint64_t> firsts = {0};
    for (const SegmentPair& pair : pairs) firsts.push_back(firsts.back() + BlockCount(pair.length));
    std::vector<RecordEntry> entries(firsts.back());
    RETURN_IF_ERROR(InParallel(pairs.size(), 1, [&](size_t at, size_t /*end*/) {
      CountChanges(pairs[at], &entries[firsts[at]]);
      return absl::OkStatus();
    }));
    return entries;
  }

  absl::Status Encode(std::span<const SegmentPair> pairs) override {
    return InParallel(pairs.size(), 1, [&](size_t at, size_t /*end*/) {
      EncodeSegment(pairs[at]);
      return absl::OkStatus();
    });
  }

  absl::Status Apply(std::span<const Patch> patches) override {
    return InParallel(patches.size(), 1, [&](size_t at, size_t /*end*/) {
      const Patch& patch = patches[at];
      const auto from = RunsOf(nullptr, *patch.from);
      const auto to = RunsOf(patch.to->base, patch.to->pattern);
      ForEachChange(patch.stored, patch.length, [&](uint64_t position, std::byte bits) {
        // Another thread may have another difference of the same segment.
        if (const uint64_t address = AddressInTarget(from, to, patch.offset + position)) {
          std::atomic_ref(*std::bit_cast<uint8_t*>(address))
              .fetch_xor(static_cast<uint8_t>(bits), std::memory_order_relaxed);
        }
      });
      return absl::OkStatus();
    });
  }

 private:
  Memory& host_;
};

}  // namespace

std::unique_ptr<DifferenceCoder> NewHostDifferenceCoder(Memory& host) {
  return std::make_unique<HostDifferenceCoder>(host);
}

}  // namespace ckptd::client
