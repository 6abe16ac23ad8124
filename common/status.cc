#include "common/status.h"

#include <cerrno>
#include <system_error>

namespace ckptd {

absl::Status ErrnoError(int error, absl::string_view what) {
  Code code = Code::kInternal;
  if (error == ENOSPC || error == EDQUOT) code = Code::kResourceExhausted;
  if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
    code = Code::kUnavailable;
  }
  return Error(code, what, ": ", std::generic_category().message(error));
}

const char* CauseName(Code code) {
  switch (code) {
    case Code::kOk:
      return "ok";
    case Code::kInvalidArgument:
      return "invalid_argument";
    case Code::kNotFound:
      return "not_found";
    case Code::kUnavailable:
      return "unavailable";
    case Code::kFailedPrecondition:
      return "mismatch";
    case Code::kDataLoss:
      return "corrupt";
    case Code::kAlreadyExists:
      return "conflict";
    case Code::kResourceExhausted:
      return "no_space";
    case Code::kAborted:
      return "aborted";
    case Code::kCancelled:
      return "cancelled";
    case Code::kUnknown:
      return "outcome_unknown";
    case Code::kDeadlineExceeded:
      return "pending";
    case Code::kPermissionDenied:
      return "denied";
    default:
      return "failed";
  }
}

absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  return status.ok() ? status : Error(status.code(), context, ": ", status.message());
}

}  // namespace ckptd
