// What libckpt does for `ckpt` inside a process that `ckpt run` started. process.proto has the
// steps.
#ifndef CKPTD_CLIENT_PROCESS_AGENT_H_
#define CKPTD_CLIENT_PROCESS_AGENT_H_

#include "client/preload/interface.h"
#include "common/net/socket.h"

namespace ckptd::client {

// For one connection at a time.
void ServeAsAgent(preload::Program& program, Socket& command);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_AGENT_H_
