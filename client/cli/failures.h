// How ckpt reports a failure: its message, its JSON and its exit status, even where a library or
// the kernel would end the process.
#ifndef CKPTD_CLIENT_CLI_FAILURES_H_
#define CKPTD_CLIENT_CLI_FAILURES_H_

#include <string>

#include "client/cli/command.h"

namespace ckptd::cli {

// One line of ASCII.
std::string JsonLine(const Fields& fields);

// These two print the failure, and return the exit status.
int ReportFailure(bool json, ckpt::Code code, const std::string& message);
// Only while an exception is being handled.
int ReportException(bool json);

// From now on, a failing mapped file, and a shortage that ends the process from any thread, are
// reported as failures too, and an unfinished pull's files are removed.
void ReportFatalErrors(bool json);

// Throws a Failure if descriptors or threads are too short to connect. gRPC would abort or hang.
void CheckRoomToConnect();

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_FAILURES_H_
