// The work on one slot: from a request, through the disks, to its reply.
#ifndef CKPTD_SERVER_DATA_SLOT_JOB_H_
#define CKPTD_SERVER_DATA_SLOT_JOB_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/link.pb.h"
#include "server/data/grant.h"
#include "server/data/link.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

class SlotJob {
 public:
  virtual ~SlotJob() = default;

  // Returns the disk requests to run. A failure ends the operation.
  virtual absl::StatusOr<std::vector<IoQueue::Request>> Start() = 0;
  // Takes their outcomes, in the same order.
  virtual absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) = 0;
  // After Finish: whether it is to be started again, once the client has written to its places.
  virtual bool unfinished() const { return false; }
};

// Starts and finishes the job, with its disk requests on this thread.
inline absl::Status RunToEnd(SlotJob& job, Answer& answer) {
  ASSIGN_OR_RETURN(const std::vector<IoQueue::Request> requests, job.Start());
  std::vector<absl::Status> outcomes;
  outcomes.reserve(requests.size());
  for (const IoQueue::Request& request : requests) outcomes.push_back(request.Run());
  return job.Finish(outcomes, answer);
}

// Where the pieces of a put, or of a probe's get, lie in their slot. Fails if they do not fit.
absl::StatusOr<SlotDigests> LayOut(const v1::Request& request, std::span<std::byte> slot);

struct Put {
  std::shared_ptr<PutTarget> put_target;  // Null for a probe, whose bytes are only checked.
  int32_t rank;
  v1::Request request;
  std::span<std::byte> slot;
  SlotDigests digests;
};

// Checks the pieces that have arrived in a slot, and writes the slot to a pack.
std::unique_ptr<SlotJob> NewPutJob(Put put);

// Gives the client places in a pack. Once it has written to them, reads them back and checks them.
std::unique_ptr<SlotJob> NewDirectPutJob(Put put);

// Answers a probe's get with what is in the slot, and its digests.
std::unique_ptr<SlotJob> NewEchoJob(std::span<std::byte> slot, Pieces pieces);

// Reads a range of a file for another node, which checks it.
std::unique_ptr<SlotJob> NewFileJob(OpenForPeer open, v1::Request request,
                                    std::span<std::byte> slot);

// Reads the blocks around the pieces of a GET or a CHECK, and checks them. A direct get of whole
// blocks is only told where they are, and an unchecked one is given them as they were read.
std::unique_ptr<SlotJob> NewGetJob(std::shared_ptr<CheckpointReader> reader, v1::Request request,
                                   std::span<std::byte> slot);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_SLOT_JOB_H_
