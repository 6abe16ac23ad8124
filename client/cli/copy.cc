// cp: copying checkpoints between servers and folders.

#include "client/run/copy.h"

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "common/clock.h"

namespace ckptd::cli {
namespace {

std::unique_ptr<client::Run> OpenSide(const Arguments& arguments, const Url& url,
                                      const client::CredentialFiles& own, const char* side) {
  client::RunOptions options = InternalOptions(arguments);
  const auto prefer = [](const std::string& path, std::string& common) {
    if (!path.empty()) common = path;
  };
  prefer(own.token, options.credentials.token);
  prefer(own.tls.authority, options.credentials.tls.authority);
  prefer(own.tls.certificate, options.credentials.tls.certificate);
  prefer(own.tls.key, options.credentials.tls.key);
  absl::StatusOr<std::unique_ptr<client::Run>> run =
      client::Run::Open(UrlAt(url, std::nullopt), options);
  Internally(Annotate(run.status(), side));
  return *std::move(run);
}

}  // namespace

Output Copy(const Arguments& arguments) {
  const absl::Time start = SteadyNow();
  const Url& destination = arguments.destination;
  if (arguments.all && (arguments.url.step || destination.step)) {
    throw Failure(ckpt::Code::kInvalidArgument, "with --all, neither URL may have a step");
  }
  const auto from = OpenSide(arguments, arguments.url, arguments.from_credentials, "the source");
  const auto to = OpenSide(arguments, destination, arguments.to_credentials, "the destination");
  const ProgressBar bar("cp");
  const client::Copied copied =
      Internally(client::CopyCheckpoints(*from, *to,
                                         {.all = arguments.all,
                                          .step = arguments.url.step,
                                          .as = destination.step,
                                          .overwrite = arguments.overwrite,
                                          .progress = bar.callback()}));
  Output output =
      DescribeTransfer("copied", destination, PublicReport(copied.report), start, copied.notes);
  output.json["copied"] = copied.steps;
  output.json["present"] = copied.present;
  if (copied.steps.empty()) output.text.erase(0, output.text.find('\n') + 1);
  if (arguments.all || copied.steps.empty()) {
    absl::StrAppendFormat(&output.text, "checkpoints in %s: %d copied, %d there already\n",
                          UrlAt(destination, std::nullopt), copied.steps.size(),
                          copied.present.size());
  }
  return output;
}

}  // namespace ckptd::cli
