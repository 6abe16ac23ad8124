// What the commands of ckpt take, give and throw.
#ifndef CKPTD_CLIENT_CLI_COMMAND_H_
#define CKPTD_CLIENT_CLI_COMMAND_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "ckpt/ckpt.hpp"
#include "client/abi/boundary.h"
#include "client/formats/excerpt.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd::cli {

struct Arguments {
  Url url;  // It has no host if none was given.
  Url destination;
  std::string path;
  ckpt::RunOptions run;
  client::CredentialFiles from_credentials;  // Each that is set replaces the one in `run`.
  client::CredentialFiles to_credentials;
  bool json = false;
  bool overwrite = false;
  bool follow_links = false;
  bool all = false;
  std::optional<Id> id;
  uint64_t size = kGiB;
  uint64_t tensor_size = 32 * kMiB;
  int repeat = 3;
  std::string memory;
  std::string only;
  client::Wanted wanted;
  std::string node;
  bool undo = false;
  std::string add_disk;
  std::string retire_disk;
  std::string forget_disk;
  uint32_t replicas = 0;
  int pid = 0;
  bool keep = false;
  absl::Duration lock_timeout = absl::Seconds(10);
};

using Fields = nlohmann::ordered_json;

// The same result in both forms.
struct Output {
  Fields json;
  std::string text;
  int exit_status = 0;
};

// Ends the command. Code::kInvalidArgument means that it was typed wrongly.
class Failure : public std::runtime_error {
 public:
  Failure(ckpt::Code code, const std::string& message) : runtime_error(message), code_(code) {}
  ckpt::Code code() const { return code_; }

 private:
  ckpt::Code code_;
};

inline void Must(const ckpt::Status& status) {
  if (!status.ok()) throw Failure(status.code(), status.message());
}

// For trouble with local files or memory, which is never a mistake in the command line.
inline void Must(const absl::Status& status) {
  if (status.ok()) return;
  ckpt::Code code = ckpt::Code::kFailed;
  if (absl::IsResourceExhausted(status)) code = ckpt::Code::kNoSpace;
  if (absl::IsUnavailable(status)) code = ckpt::Code::kUnavailable;
  throw Failure(code, std::string(status.message()));
}

template <template <typename> typename Result, typename T>
T Must(Result<T> result) {
  Must(result.status());
  return *std::move(result);
}

// With the code that it would have through the public API.
inline void Internally(const absl::Status& status) {
  Must(ckpt::Status::From(client::ToError(status)));
}

template <typename T>
T Internally(absl::StatusOr<T> result) {
  Internally(result.status());
  return *std::move(result);
}

inline client::RunOptions InternalOptions(const Arguments& arguments) {
  const ckpt_run_options c = ckpt::internal::ToC(arguments.run);
  return Internally(client::ReadOptions(&c));
}

inline ckpt::Report PublicReport(absl::StatusOr<client::Report> report) {
  ckpt_report* given = nullptr;
  Internally(client::GiveReport(std::move(report), &given));
  return Must(ckpt::internal::TakeReport(nullptr, given));
}

inline std::string UrlAt(Url url, std::optional<int64_t> step) {
  url.step = step;
  return url.ToString();
}

inline ckpt::Run OpenRun(const Arguments& arguments) {
  return Must(ckpt::Run::Open(UrlAt(arguments.url, std::nullopt), arguments.run));
}

// With a new run under the URL's.
inline Arguments ScratchUnder(Arguments arguments, const char* purpose) {
  absl::StrAppend(&arguments.url.run, arguments.url.run.empty() ? "" : "/", purpose, "-",
                  Id::Random().Hex().substr(0, 12));
  return arguments;
}

inline ckpt::Checkpoint FindCheckpoint(const Arguments& arguments) {
  return Must(OpenRun(arguments).Find(arguments.url.step.value_or(ckpt::kLatest)));
}

inline double GigabytesPerSecond(uint64_t bytes, double seconds) {
  return seconds > 0 ? static_cast<double>(bytes) / seconds / 1e9 : 0;
}

// `start` is the command's, so that the time includes all its work.
Output DescribeTransfer(const char* verb, const Url& run, const ckpt::Report& report,
                        absl::Time start, const std::vector<std::string>& notes = {});

Output Push(const Arguments& arguments);
Output Pull(const Arguments& arguments);
Output Copy(const Arguments& arguments);
Output Verify(const Arguments& arguments);
Output List(const Arguments& arguments);
Output Show(const Arguments& arguments);
Output Remove(const Arguments& arguments);
Output Rewind(const Arguments& arguments);
Output Pin(const Arguments& arguments);
Output Unpin(const Arguments& arguments);
Output Doctor(const Arguments& arguments);
Output Disks(const Arguments& arguments);
Output Drain(const Arguments& arguments);
Output Forget(const Arguments& arguments);
Output Replicas(const Arguments& arguments);
Output Bench(const Arguments& arguments);
Output Suspend(const Arguments& arguments);
Output Resume(const Arguments& arguments);

// Such as "rdma, mlx5_0 to mlx5_2".
inline std::string WithNics(const std::string& transport, const std::string& nics) {
  return nics.empty() ? transport : transport + ", " + Printable(nics);
}

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_COMMAND_H_
