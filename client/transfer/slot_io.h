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
// queue's buffer. Shared slots take the place of that buffer. Encoded pieces always go through a
// buffer, which is on their GPU if the transport can reach that. Nothing of it is in flight on a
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

  const v1::Piece& PieceAt(size_t index) const {
    return batch_.request.pieces(static_cast<int>(index));
  }
  // These two go by the offsets.
  absl::Status RouteAll();
  absl::Status Route(size_t piece);
  // Why the encoded pieces cannot go through the queue's own buffer, if they cannot.
  absl::Status ReachOwnBuffer();
  absl::Status TakeOwnBuffer();
  // The shared slot, or the queue's buffer on the host. Counts these bytes as staged, if they are.
  absl::StatusOr<std::byte*> Stage(uint64_t bytes);
  // From the buffer, which mirrors the slot.
  void AddSegment(uint64_t slot_offset, uint64_t length);
  absl::Status BorrowQueue();
  absl::StatusOr<std::vector<Digest>> AwaitDigests();

  Batch batch_;
  const bool distrusted_;
  Transport& transport_;
  const std::shared_ptr<SharedSlots> shared_;
  MemoryMap& memories_;
  MemoryMap::BorrowedQueue queue_;
  std::optional<SlotSegment> buffer_;
  std::vector<SlotSegment> segments_;
  std::vector<Staged> staged_;
  std::vector<uint64_t> offsets_;  // Of the pieces, in the slot.
  Region encoded_;                 // The buffer of a batch that needs the codec.
  bool any_in_place_ = false;
  uint64_t staged_bytes_ = 0;
  std::string why_staged_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_SLOT_IO_H_
