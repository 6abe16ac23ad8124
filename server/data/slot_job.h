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
#include "server/store/disk.h"

namespace ckptd::server {

class SlotJob {
 public:
  virtual ~SlotJob() = default;

  // Returns the disk requests to run. A failure ends the operation.
  virtual absl::StatusOr<std::vector<IoQueue::Request>> Start() = 0;
  // Takes their outcomes, in the same order. Returns the pieces that go out with the reply.
  virtual absl::StatusOr<Pieces> Finish(const std::vector<absl::Status>& outcomes,
                                        v1::Reply& reply) = 0;
};

// Where a put's pieces lie in its slot. Fails if they do not fit.
absl::StatusOr<Pieces> LayOutPut(const v1::Request& request, std::span<std::byte> slot);

// Checks the pieces that have arrived in a slot, and writes the slot to a pack.
std::unique_ptr<SlotJob> NewPutJob(std::shared_ptr<Draft> draft, int32_t rank, v1::Request request,
                                   std::span<std::byte> slot, Pieces pieces);

// Reads the blocks around the pieces of a GET or a CHECK, and checks them.
std::unique_ptr<SlotJob> NewGetJob(std::shared_ptr<Reader> reader, v1::Request request,
                                   std::span<std::byte> slot);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_SLOT_JOB_H_
