// Errors are absl::Status. Each code has one meaning, on both ends and across the wire:
//
//   InvalidArgument: bad input                 NotFound: no such checkpoint, and nothing else
//   Unavailable: no answer; try again          FailedPrecondition: states or ranks mismatch
//   DataLoss: a digest does not match          AlreadyExists: the step exists, or is pinned
//   ResourceExhausted: the disks are full      Aborted: the save or read was given up
//   Cancelled: by the caller                   Unknown: a commit's outcome is unknown
//   PermissionDenied: by a token, or by TLS    DeadlineExceeded: a wait's own limit ran out
//   Internal: anything else
#ifndef CKPTD_COMMON_STATUS_H_
#define CKPTD_COMMON_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace ckptd {

template <typename... Parts>
absl::Status Error(absl::StatusCode code, const Parts&... parts) {
  return {code, absl::StrCat(parts...)};
}

using Code = absl::StatusCode;

// "WHAT: strerror". A full disk is ResourceExhausted, and a want of descriptors or memory is
// Unavailable. All else is Internal: a missing file must never read as a missing checkpoint.
absl::Status ErrnoError(int error, absl::string_view what);

// As the public API names it, such as "no_space".
const char* CauseName(Code code);

// The same code, with "CONTEXT: " before the message. OK stays OK.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

}  // namespace ckptd

#define RETURN_IF_ERROR(expression)                                                              \
  do {                                                                                           \
    if (absl::Status status_of_call = (expression); !status_of_call.ok()) return status_of_call; \
  } while (false)

#define CKPTD_JOIN_INNER(a, b) a##b
#define CKPTD_JOIN(a, b) CKPTD_JOIN_INNER(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define CKPTD_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                      \
  if (!result.ok()) return result.status();         \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  CKPTD_ASSIGN_OR_RETURN(CKPTD_JOIN(result_of_line_, __LINE__), target, __VA_ARGS__)

#endif  // CKPTD_COMMON_STATUS_H_
