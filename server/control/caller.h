// Who has made a call, and what they may do.
#ifndef CKPTD_SERVER_CONTROL_CALLER_H_
#define CKPTD_SERVER_CONTROL_CALLER_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace ckptd::server {

using TokenHash = std::array<uint8_t, 32>;

// Rights are prefixes of runs. Whoever may write a run may read it too, since a save is told which
// bytes the run has already.
struct Caller {
  // With every right, for a server that has no tokens.
  static Caller Anyone() { return {.writes = {""}}; }

  bool MayRead(const std::string& run) const;
  // Each is PermissionDenied, or OK.
  absl::Status CheckRead(const std::string& run) const;
  absl::Status CheckWrite(const std::string& run) const;
  // Whether some run at or under the prefix may be read.
  absl::Status CheckList(const std::string& prefix) const;

  // Who calls: the token's name, or else the local user's, or else the peer's IP address.
  std::string name;
  std::vector<std::string> reads;
  std::vector<std::string> writes;
  TokenHash token{};
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_CALLER_H_
