// Keeping one link's slots busy with batches from the backlog.
#ifndef CKPTD_CLIENT_CORE_PUMP_H_
#define CKPTD_CLIENT_CORE_PUMP_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/core/backlog.h"
#include "client/core/load.h"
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
  // Gives the free slots batches, and sends them.
  absl::Status Fill();
  absl::Status Settle(const v1::Reply& reply);
  // Returns the piece whose bytes were wrong at the far end of the move, if any.
  absl::StatusOr<std::optional<size_t>> Land(Load& load, const v1::Reply& reply);

  std::unique_ptr<Link> link_;
  Route& route_;
  Backlog& backlog_;
  MemoryMap& memories_;
  std::vector<std::unique_ptr<Load>> loads_;  // By slot.
  bool yield_ = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CORE_PUMP_H_
