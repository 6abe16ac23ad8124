// The function through which the library of `ckpt run` hands a connection over. It is no part of
// the API.

#include "client/process/agent.h"

#include <fcntl.h>

#include <utility>

#include "ckpt/ckpt.h"
#include "client/abi/boundary.h"
#include "common/fd.h"

extern "C" CKPT_API ckptd::preload::Serve ckpt_private_serve;

bool ckpt_private_serve(int version, ckptd::preload::Program* program, int connection) {
  if (version != ckptd::preload::Program::kVersion) return false;
  if (program == nullptr) return true;
  ckpt_error_free(ckptd::client::Guarded([&] {
    ckptd::Fd own(fcntl(connection, F_DUPFD_CLOEXEC, 0));
    if (!own.valid() || fcntl(own.get(), F_SETFL, O_NONBLOCK) != 0) return absl::OkStatus();
    ckptd::Socket command(std::move(own));
    ckptd::client::ServeAsAgent(*program, command);
    return absl::OkStatus();
  }));
  return true;
}
