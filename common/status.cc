#include "common/status.h"

#include <cerrno>
#include <system_error>

namespace ckptd {

absl::Status ErrnoError(int error, absl::string_view what) {
  const bool full = error == ENOSPC || error == EDQUOT;
  return Error(full ? Code::kResourceExhausted : Code::kInternal, what, ": ",
               std::generic_category().message(error));
}

absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  return status.ok() ? status : Error(status.code(), context, ": ", status.message());
}

}  // namespace ckptd
