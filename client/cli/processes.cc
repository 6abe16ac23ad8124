// suspend and resume: the commands for another process's use of its GPUs.

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/abi/boundary.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "client/process/member.h"
#include "client/process/suspend.h"
#include "client/process/tree.h"
#include "common/clock.h"

namespace ckptd::cli {
namespace {

class ProcessCommand {
 public:
  ProcessCommand(const Arguments& arguments, const char* verb)
      : arguments_(arguments), verb_(verb) {}

  // From now on no ordinary signal ends the command, which would leave the process half way.
  void Begin() {
    if (bar_) return;
    for (const int signal : {SIGHUP, SIGPIPE, SIGQUIT}) std::signal(signal, SIG_IGN);
    progress_ =
        bar_.emplace(absl::StrCat("process ", arguments_.pid), /*stubborn=*/true).callback();
  }

  std::optional<Url> url() const {
    return arguments_.url.servers.empty() ? std::nullopt : std::optional(arguments_.url);
  }
  // The first call of its callback begins the command.
  client::SuspendOptions options() {
    const auto progress = [this](uint64_t done, uint64_t total) {
      Begin();
      return progress_(done, total);
    };
    return {InternalOptions(arguments_), progress, arguments_.keep};
  }

  Output Describe(const absl::Status& by_driver) const {
    Internally(by_driver);
    const double seconds = absl::ToDoubleSeconds(SteadyNow() - start_);
    return {{{"pid", arguments_.pid}, {"seconds", seconds}},
            absl::StrFormat("%s process %d in %.2f s\n", verb_, arguments_.pid, seconds)};
  }

  Output Describe(const absl::StatusOr<client::Report>& report) const {
    Output output = DescribeTransfer(verb_, arguments_.url, PublicReport(report), start_);
    output.json["pid"] = arguments_.pid;
    return output;
  }

  Output Describe(const client::TreeReport& tree) const {
    Output output =
        DescribeTransfer(verb_, tree.url, PublicReport(tree.report), start_, tree.notes);
    output.json["pid"] = arguments_.pid;
    output.json["pids"] = tree.pids;
    output.json["driver_seconds"] = absl::ToDoubleSeconds(tree.in_driver);
    if (tree.pids.size() > 1)
      absl::StrAppend(&output.text, "that is the memory of ", tree.pids.size(), " processes\n");
    return output;
  }

 private:
  const Arguments& arguments_;
  const char* const verb_;
  const absl::Time start_ = SteadyNow();
  std::optional<ProgressBar> bar_;
  client::Progress progress_;
};

}  // namespace

Output Suspend(const Arguments& arguments) {
  ProcessCommand command(arguments, "suspended");
  const pid_t pid = arguments.pid;
  std::vector<pid_t> members = client::MembersOf(pid);
  if (!command.url()) {
    std::erase(members, pid);
    if (!members.empty()) {
      throw Failure(
          ckpt::Code::kInvalidArgument,
          absl::StrCat("process ", pid, " has descendants that use CUDA (",
                       absl::StrJoin(members, ", "), "); give a URL to suspend them all"));
    }
    command.Begin();
    return command.Describe(client::SuspendProcess(pid, arguments.lock_timeout));
  }
  if (members.empty()) {
    command.Begin();
    return command.Describe(
        client::SuspendProcessTo(pid, arguments.url, arguments.lock_timeout, command.options()));
  }
  const client::TreeReport tree = Internally(
      client::SuspendTree(pid, arguments.url, arguments.lock_timeout, command.options()));
  Output output = command.Describe(tree);
  output.json["bytes_outside"] = tree.report.bytes_outside;
  absl::StrAppend(&output.text, "the driver keeps at most ", FormatBytes(tree.report.bytes_outside),
                  " more in host memory\n");
  return output;
}

Output Resume(const Arguments& arguments) {
  ProcessCommand command(arguments, "resumed");
  const pid_t pid = arguments.pid;
  if (const std::optional<client::TreeReport> tree = Internally(
          client::ResumeTree(pid, command.url(), arguments.lock_timeout, command.options()))) {
    return command.Describe(*tree);
  }
  command.Begin();
  if (const std::vector<pid_t> members = client::MembersOf(pid);
      !members.empty() && !client::UsesCuda(pid)) {
    throw Failure(ckpt::Code::kConflict,
                  absl::StrCat("process ", pid,
                               " is not suspended; a descendant that was suspended with no URL is "
                               "resumed by its own id (",
                               absl::StrJoin(members, ", "), ")"));
  }
  if (!command.url() || client::IsMember(pid)) return command.Describe(client::ResumeProcess(pid));
  return command.Describe(client::ResumeProcessFrom(pid, arguments.url, command.options()));
}

}  // namespace ckptd::cli
