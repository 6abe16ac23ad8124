// Waiting for a run's next checkpoint.
#ifndef CKPTD_CLIENT_RUN_FOLLOW_H_
#define CKPTD_CLIENT_RUN_FOLLOW_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/control/context.h"
#include "client/run/checkpoint.h"

namespace ckptd::client {

// The first one that is new to the cursor. DeadlineExceeded if the server says that there is none
// by the limit; a server that is away is waited for as long as the run's timeout allows.
absl::StatusOr<std::unique_ptr<Checkpoint>> FindNext(const std::shared_ptr<Context>& context,
                                                     const v1::Cursor& cursor,
                                                     absl::Duration limit);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_FOLLOW_H_
