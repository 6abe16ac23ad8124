// Keeping one link's slots busy with batches from the queue.
//
// Waiting for a GPU spins a core. So while the server has the other slots to work on, the driver
// leaves one with the GPU and waits for a reply instead; by then the GPU is done.
#ifndef CKPTD_CLIENT_TRANSFER_LINK_DRIVER_H_
#define CKPTD_CLIENT_TRANSFER_LINK_DRIVER_H_

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transfer/batch_queue.h"
#include "client/transfer/slot_io.h"
#include "client/transport/routes.h"

namespace ckptd::client {

class LinkDriver {
 public:
  LinkDriver(std::unique_ptr<Link> link, Route& route, BatchQueue& batches, MemoryMap& memories);
  LinkDriver(const LinkDriver&) = delete;
  LinkDriver& operator=(const LinkDriver&) = delete;
  // Closes the link, and puts back the batches that are not done.
  ~LinkDriver();

  // Returns OK when there is no work, or the server wants the lane back. Unavailable means that
  // another link may do better; any other failure ends the transfer.
  absl::Status Run();

 private:
  absl::Status Drive();
  // Gives the free slots batches.
  absl::Status Fill();
  absl::Status Ask(const v1::Request& request, std::span<const SlotSegment> segments);
  absl::Status Handle(const v1::Reply& reply);
  // Goes on with a slot whose copies have been started: at once, or if a GPU makes them, later.
  absl::Status Started(uint32_t slot);
  // Waits for the oldest such slot, and then sends its put or checks its get.
  absl::Status Advance();
  // `wrong` is a piece whose bytes were so at the far end of the move.
  absl::Status Complete(uint32_t slot, std::optional<size_t> wrong);

  std::unique_ptr<Link> link_;
  Route& route_;
  BatchQueue& batches_;
  MemoryMap& memories_;
  std::vector<std::unique_ptr<SlotIo>> slot_ios_;  // By slot.
  std::deque<uint32_t> copying_;
  size_t unanswered_ = 0;
  bool yield_ = false;
  bool local_fault_ = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_LINK_DRIVER_H_
