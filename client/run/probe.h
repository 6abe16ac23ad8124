// Measuring the link alone. The server checks what is put and drops it, and answers gets with
// noise.
#ifndef CKPTD_CLIENT_RUN_PROBE_H_
#define CKPTD_CLIENT_RUN_PROBE_H_

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "ckptd/link.pb.h"
#include "client/control/context.h"
#include "client/plan/report.h"

namespace ckptd::client {

// Puts the bytes, or overwrites them, with every digest made and checked as in a save or a restore.
absl::StatusOr<Report> ProbeLink(Context& context, v1::Request::Kind kind,
                                 std::span<std::byte> bytes, const Progress& progress);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_PROBE_H_
