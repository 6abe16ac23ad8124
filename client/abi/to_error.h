// The public form of a failure.
#ifndef CKPTD_CLIENT_ABI_TO_ERROR_H_
#define CKPTD_CLIENT_ABI_TO_ERROR_H_

#include "absl/status/status.h"
#include "ckpt/ckpt.h"

namespace ckptd::client {

// Null for OK.
ckpt_error* ToError(const absl::Status& status);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_ABI_TO_ERROR_H_
