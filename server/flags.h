// ckptd's command line.
#ifndef CKPTD_SERVER_FLAGS_H_
#define CKPTD_SERVER_FLAGS_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/control/caller.h"
#include "server/server.h"

namespace ckptd::server {

struct Flags {
  ServerOptions server;
  bool json_logs = false;
  absl::Duration drain_timeout = absl::Seconds(25);
  std::optional<Caller> new_token;  // To add to the file of tokens, rather than serve.
  std::string folder;               // To serve for the client that has started this process.
  bool create_folder = false;
};

// Nothing if the help or the version was asked for, and has been printed.
absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, char** argv);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_FLAGS_H_
