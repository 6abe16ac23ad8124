// The server's end of a data link, whatever carries it.
#ifndef CKPTD_SERVER_DATA_LINK_H_
#define CKPTD_SERVER_DATA_LINK_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/link.pb.h"
#include "common/pages.h"
#include "common/wait.h"
#include "server/data/slot_digests.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

struct Answer {
  v1::Reply reply;
  Pieces pieces;                             // What a get has made ready.
  std::vector<std::shared_ptr<File>> files;  // Those of the reply's packs.
};

// Not thread-safe. Once the destructor has returned, the client can reach no slot of the lane's.
class Link {
 public:
  virtual ~Link() = default;

  virtual const char* transport() const = 0;
  // A core that is near where the link's bytes arrive, if that is known.
  virtual std::optional<int> near_cpu() const = 0;
  // Whether it can carry descriptors.
  virtual bool local() const { return false; }

  // Whether the client keeps it while idle, until it is told that others wait.
  virtual bool lingers() const { return false; }

  // Lends the client a lane's slots, and returns them; or returns those that the client brought.
  virtual absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> slots,
                                                               const WaitLimits& limits) = 0;
  // Nothing, if the time runs out or `wake_fd` becomes readable first.
  virtual absl::StatusOr<std::optional<std::string>> Receive(const WaitLimits& limits,
                                                             int wake_fd) = 0;
  // Returns once the pieces of the put just received are in their places. By default they were
  // there before it.
  virtual absl::Status Fill(SlotDigests& /*slot*/, const WaitLimits& /*limits*/) {
    return absl::OkStatus();
  }
  virtual absl::Status Send(const Answer& answer, const WaitLimits& limits) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LINK_H_
