// suspend and resume: the commands for another process's use of its GPUs.

#include <csignal>
#include <functional>

#include "absl/strings/str_format.h"
#include "client/abi/boundary.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "client/process/suspend.h"
#include "common/clock.h"

namespace ckptd::cli {
namespace {

using WithoutStore = std::function<absl::Status()>;
using WithStore = std::function<absl::StatusOr<client::Report>(const client::SuspendOptions&)>;

Output Run(const Arguments& arguments, const char* verb, const WithoutStore& without,
           const WithStore& with) {
  const absl::Time start = SteadyNow();
  // If this command ended half way, the process would be left locked, or lost.
  const ProgressBar bar(absl::StrCat("process ", arguments.pid), /*stubborn=*/true);
  for (const int signal : {SIGHUP, SIGPIPE, SIGQUIT}) std::signal(signal, SIG_IGN);

  if (arguments.url.servers.empty()) {
    Internally(without());
    const double seconds = absl::ToDoubleSeconds(SteadyNow() - start);
    return {{{"pid", arguments.pid}, {"seconds", seconds}},
            absl::StrFormat("%s process %d in %.2f s\n", verb, arguments.pid, seconds)};
  }
  Output output = DescribeTransfer(
      verb, arguments.url, PublicReport(with({InternalOptions(arguments), bar.callback()})), start);
  output.json["pid"] = arguments.pid;
  return output;
}

}  // namespace

Output Suspend(const Arguments& arguments) {
  return Run(
      arguments, "suspended",
      [&] { return client::SuspendProcess(arguments.pid, arguments.lock_timeout); },
      [&](const client::SuspendOptions& options) {
        return client::SuspendProcessTo(arguments.pid, arguments.url, arguments.lock_timeout,
                                        options);
      });
}

Output Resume(const Arguments& arguments) {
  return Run(
      arguments, "resumed", [&] { return client::ResumeProcess(arguments.pid); },
      [&](const client::SuspendOptions& options) {
        return client::ResumeProcessFrom(arguments.pid, arguments.url, options);
      });
}

}  // namespace ckptd::cli
