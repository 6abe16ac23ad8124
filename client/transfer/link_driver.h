// Keeping one link's slots busy with batches from the backlog.
//
// Waiting for a GPU spins a core. So while the server has the other slots to work on, the pump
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

class Pump {
 public:
  Pump(std::unique_ptr<Link> link, Route& route, Backlog& backlog, MemoryMap& memories);
  Pump(const Pump&) = delete;
  Pump& operator=(const Pump&) = delete;
  // Closes the link, and puts back the batches that are not done.
  ~Pump();

  // Returns OK when there is no work, or the server wants the lane back. Unavailable means that
  // another link may do better; any other failure ends the transfer.
  absl::Status Run();

 private:
  // Gives the free slots batches.
  absl::Status Fill();
  absl::Status Ask(const v1::Request& request, std::span<const Part> parts);
  absl::Status Handle(const v1::Reply& reply);
  // Goes on with a load whose copies have been started: at once, or if a GPU makes them, later.
  absl::Status Started(uint32_t slot);
  // Waits for the oldest such load, and then sends its put or checks its get.
  absl::Status Advance();
  // `wrong` is a piece whose bytes were so at the far end of the move.
  absl::Status Settle(uint32_t slot, std::optional<size_t> wrong);

  std::unique_ptr<Link> link_;
  Route& route_;
  Backlog& backlog_;
  MemoryMap& memories_;
  std::vector<std::unique_ptr<Load>> loads_;  // By slot.
  std::deque<uint32_t> copying_;
  size_t unanswered_ = 0;
  bool yield_ = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_LINK_DRIVER_H_
