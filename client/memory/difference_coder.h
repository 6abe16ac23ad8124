// Making differences from the bytes in a Memory, and applying them there.
#ifndef CKPTD_CLIENT_MEMORY_DIFFERENCE_CODER_H_
#define CKPTD_CLIENT_MEMORY_DIFFERENCE_CODER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/region.h"
#include "common/codec/difference_format.h"
#include "common/digest.h"

namespace ckptd::client {

// One segment of a difference, and the part of its shard that it is to change.
struct Patch {
  std::span<const std::byte> stored;
  uint64_t offset;  // Of the segment, in the shard.
  uint64_t length;
  const Pattern* from;  // The shard's bytes that `to` has.
  const Region* to;
};

// Each call returns once it is done, and waits for none of the caller's streams. The stored
// segments of a call lie in one of its rooms. Thread-safe.
class DifferenceCoder {
 public:
  virtual ~DifferenceCoder() = default;

  // Host memory that the Memory's queues can reach too. ResourceExhausted if there is none.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> BorrowRoom(uint64_t bytes) = 0;
  virtual absl::StatusOr<std::vector<Digest>> Hash(std::span<const Span> spans) = 0;
  // An entry for each block, without its offset.
  virtual absl::StatusOr<std::vector<RecordEntry>> Count(std::span<const SegmentPair> pairs) = 0;
  virtual absl::Status Encode(std::span<const SegmentPair> pairs) = 0;
  // In any order, since a patch is an XOR. For the same reason, a second call undoes the first.
  virtual absl::Status Apply(std::span<const Patch> patches) = 0;
};

class Memory;

std::unique_ptr<DifferenceCoder> NewHostDifferenceCoder(Memory& host);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_DIFFERENCE_CODER_H_
