// One reliable RDMA connection: link messages as SENDs, and one-sided WRITEs and READs.
#ifndef CKPTD_COMMON_RDMA_QUEUE_PAIR_H_
#define CKPTD_COMMON_RDMA_QUEUE_PAIR_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/pages.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd {

// Work is carried out in the order it is posted, so a message that follows a WRITE arrives after
// its bytes. Every receive is posted before the connection is made, and the slot protocol never
// has more messages under way than one for each slot and a notice, so a SEND always finds one.
//
// Whatever goes wrong with the connection is Unavailable. Not thread-safe. Once the destructor
// has returned, the NIC touches no memory on this connection's behalf.
class QueuePair {
 public:
  struct WorkRequest {
    std::span<std::byte> local;
    uint32_t lkey;
    uint64_t remote;
    uint32_t rkey;
  };

  // `id` must be bound to a device and use `channel`, alone. `domain` must outlive the result.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(EventChannel channel, CmId id,
                                                           ibv_pd* domain);
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  ~QueuePair();

  // Returns the peer's answer: ESTABLISHED or REJECTED, with its message.
  absl::StatusOr<CmEvent> Connect(const std::string& message, const WaitLimits& limits);
  absl::Status Accept(const std::string& message, uint8_t reads_in, const WaitLimits& limits);

  // These return once posted. Transfers longer than the port's largest message are split.
  absl::Status Write(std::span<const WorkRequest> transfers, const WaitLimits& limits);
  absl::Status Send(const std::string& message, const WaitLimits& limits);
  // Returns once the bytes have arrived.
  absl::Status Read(std::span<const WorkRequest> transfers, const WaitLimits& limits);

  // Nothing, if the time runs out or `wake_fd` becomes readable first.
  absl::StatusOr<std::optional<std::string>> Receive(const WaitLimits& limits, int wake_fd = -1);

 private:
  QueuePair(EventChannel channel, CmId id, Pages buffers)
      : channel_(std::move(channel)), id_(std::move(id)), buffers_(std::move(buffers)) {}

  absl::Status Init(ibv_pd* domain);
  std::span<std::byte> Buffer(size_t index) const;
  absl::Status PostReceive(size_t index);
  absl::Status Post(ibv_wr_opcode opcode, const WorkRequest& transfer, bool signal,
                    const WaitLimits& limits);
  absl::Status PostAll(ibv_wr_opcode opcode, std::span<const WorkRequest> transfers,
                       const WaitLimits& limits);
  absl::Status AwaitCompleted(uint64_t count, const WaitLimits& limits);
  // Each returns whether anything completed.
  absl::StatusOr<bool> Reap();
  absl::StatusOr<bool> Progress(const WaitLimits& limits, int wake_fd);

  EventChannel channel_;
  CmId id_;
  Pages buffers_;
  MemoryRegion buffers_region_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> completions_;
  Owned<ibv_cq, ibv_destroy_cq> queue_;
  ibv_device_attr device_{};
  uint64_t max_message_ = 0;

  // Work requests are numbered from 1; a completion vouches for all before it.
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  std::deque<uint64_t> sends_;  // The numbers of the last SENDs, whose buffers may be in use.
  uint64_t send_count_ = 0;
  std::deque<std::string> inbox_;
};

// Whether the NIC could not reach the memory at this end, as opposed to trouble in the fabric.
bool IsLocalFault(const absl::Status& failure);

// Waits for the next event on a channel.
absl::StatusOr<CmEvent> AwaitCmEvent(rdma_event_channel* channel, const WaitLimits& limits);

}  // namespace ckptd

#endif  // CKPTD_COMMON_RDMA_QUEUE_PAIR_H_
