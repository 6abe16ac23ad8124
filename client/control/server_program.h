// Starting the ckptd that came with this library.
#ifndef CKPTD_CLIENT_CONTROL_SERVER_PROGRAM_H_
#define CKPTD_CLIENT_CONTROL_SERVER_PROGRAM_H_

#include <string>

#include "absl/status/status.h"
#include "common/wait.h"

namespace ckptd::client {

// OK once some ckptd has the folder's socket. Unless `create`, NotFound if it holds no store.
absl::Status StartServerFor(const std::string& folder, bool create,
                            const CancelCheck& cancel_check);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_SERVER_PROGRAM_H_
