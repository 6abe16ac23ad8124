// The server's end of a data link, whatever carries it.
#ifndef CKPTD_SERVER_DATA_LINK_H_
#define CKPTD_SERVER_DATA_LINK_H_

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/link.pb.h"
#include "common/wait.h"

namespace ckptd::server {

using Pieces = std::vector<std::span<std::byte>>;

// Not thread-safe. Once the destructor has returned, the client can reach no slot.
class Link {
 public:
  virtual ~Link() = default;

  // Lends the client a lane's slots.
  virtual absl::Status Welcome(std::span<std::byte> slots, const Patience& patience) = 0;
  // Nothing, if the time runs out or `wake_fd` becomes readable first.
  virtual absl::StatusOr<std::optional<std::string>> Receive(const Patience& patience,
                                                             int wake_fd) = 0;
  // Returns once the pieces of the put just received are in their places.
  virtual absl::Status Fill(const Pieces& pieces, const Patience& patience) = 0;
  // `pieces` are what a get has made ready.
  virtual absl::Status Send(const v1::Reply& reply, const Pieces& pieces,
                            const Patience& patience) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_LINK_H_
