// Encoding the differences between shards and their earlier versions, in one Memory.
//
// Each difference is then applied to the earlier version, which must come to have the shard's
// digests. The server cannot check that, and it leaves a reference ready for the next save.
#ifndef CKPTD_CLIENT_RUN_COMPARISON_H_
#define CKPTD_CLIENT_RUN_COMPARISON_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "ckptd/manifest.pb.h"
#include "client/memory/memory.h"

namespace ckptd::client {

// One shard's difference, while it is made.
struct DifferenceDraft {
  const v1::Shard* shard = nullptr;
  const std::byte* now = nullptr;
  std::span<const Digest> digests;

  std::vector<Digest> before;  // Of the earlier version's blocks, so far.
  std::vector<uint32_t> segment_sizes;
  uint64_t size = 0;
  std::vector<std::span<std::byte>> stored;  // One after another.
  bool given_up = false;                     // It is too large, and its earlier bytes are spoilt.
};

// Whole segments of a shard's earlier version.
struct EarlierBytes {
  DifferenceDraft* draft;
  uint64_t offset;
  Region region;  // Dense.
};

// The stored bytes last as long as it does.
class Comparison {
 public:
  // The differences take at most `budget` bytes of host memory.
  explicit Comparison(uint64_t budget) : budget_(budget) {}

  // The pieces of a draft come in order. Aborted if a shard has changed since it was hashed.
  absl::Status Compare(Memory& memory, std::span<const EarlierBytes> pieces);

 private:
  struct Segment {
    const EarlierBytes* piece;
    uint64_t offset;  // In the shard.
    SegmentPair pair;
    std::span<RecordEntry> entries{};

    uint32_t& size() const { return piece->draft->segment_sizes[offset / kSegmentBytes]; }
  };

  static absl::StatusOr<std::vector<Segment>> FindChanged(DifferenceCoder& coder,
                                                          std::span<const EarlierBytes> pieces);
  // Drops those of the drafts that are given up, and returns what the others take.
  uint64_t Size(std::vector<Segment>& segments, std::span<RecordEntry> entries);
  static absl::Status EncodeAndApply(DifferenceCoder& coder, std::span<const Segment> segments,
                                     std::byte* room);

  uint64_t budget_;
  std::vector<std::shared_ptr<std::byte>> rooms_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_COMPARISON_H_
