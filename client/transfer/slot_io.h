// One batch on its way through a slot: how each of its pieces gets to or from the link.
#ifndef CKPTD_CLIENT_TRANSFER_SLOT_IO_H_
#define CKPTD_CLIENT_TRANSFER_SLOT_IO_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/memory_map.h"
#include "client/plan/batch.h"
#include "client/transport/transport.h"

namespace ckptd::client {

// A piece moves in place where the transport can reach it, and is otherwise staged through the
// queue's buffer. Shared slots take the place of that buffer. Nothing of it is in flight on a
// GPU once it is destroyed.
class SlotIo {
 public:
  // `distrusted` moves no piece in place. `shared` may be null.
  SlotIo(Batch batch, bool distrusted, Transport& transport, std::shared_ptr<SharedSlots> shared,
         MemoryMap& memories);

  Batch& batch() { return batch_; }
  const std::vector<SlotSegment>& segments() const { return segments_; }
  // If not, wrong bytes at the far end are not the fault of a direct path.
  bool any_in_place() const { return any_in_place_; }
  // Whether one of the waits may find a GPU still at work.
  bool uses_gpu() const { return queue_ != nullptr && !batch_.memory->on_host(); }
  uint64_t staged_bytes() const { return staged_bytes_; }
  const std::string& why_staged() const { return why_staged_; }

  // Starts the copies of a put's staged pieces, and then waits for them.
  absl::Status StartPut();
  absl::Status AwaitPut();

  // For a reply with places: has the GPU write the pieces there, or read them from there.
  absl::Status UseFiles(const v1::Reply& reply, std::vector<Fd> descriptors);

  // Finds the segments that a get's pieces are to be fetched into.
  absl::Status StartGet(const v1::Reply& reply);
  // Starts putting fetched pieces in their places, and hashing them there.
  absl::Status StartLanding();
  // Returns a piece that is wrong there, if any.
  absl::StatusOr<std::optional<size_t>> AwaitLanding();

 private:
  struct Staged {
    Span span;
    std::byte* buffer;
  };

  absl::Status Route(const Span& span, uint64_t slot_offset);
  absl::Status RouteThroughSlot(const Span& span, uint64_t slot_offset);
  absl::Status BorrowQueue();

  Batch batch_;
  const bool distrusted_;
  Transport& transport_;
  const std::shared_ptr<SharedSlots> shared_;
  MemoryMap& memories_;
  MemoryMap::BorrowedQueue queue_;
  std::optional<SlotSegment> buffer_;
  std::vector<SlotSegment> segments_;
  std::vector<Staged> staged_;
  bool any_in_place_ = false;
  uint64_t staged_bytes_ = 0;
  std::string why_staged_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_SLOT_IO_H_
