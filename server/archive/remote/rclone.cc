#include "server/archive/remote/rclone.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <regex>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// Restores wait for reads. A write may take long to drain rclone's buffers over a slow link.
constexpr absl::Duration kReadSilence = absl::Seconds(30);
constexpr absl::Duration kWriteSilence = absl::Minutes(10);
constexpr int kDirectoryNotFound = 3;

std::span<const std::byte> BytesOfText(absl::string_view text) {
  return std::as_bytes(std::span(text.data(), text.size()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rclone>> Rclone::Find(const std::string& root) {
  const char* path = std::getenv("PATH");
  for (const absl::string_view directory : absl::StrSplit(path == nullptr ? "" : path, ':')) {
    std::string program = absl::StrCat(directory, "/rclone");
    if (directory.empty() || access(program.c_str(), X_OK) != 0) continue;
    std::unique_ptr<Rclone> found(new Rclone(std::move(program), root));
    // Its name would then have the parameters that follow, which may be secret.
    if (found->parameters_.empty() || !std::regex_search(found->name_, std::regex(R"(://|,\w+=)")))
      return found;
    return absl::InvalidArgumentError(
        "a parameter's value that has a colon must be in quotes, as in endpoint='https://host'");
  }
  return absl::InvalidArgumentError(
      "it needs the program rclone, which is not on PATH; install it");
}

Rclone::Rclone(std::string program, const std::string& root) : program_(std::move(program)) {
  // NAME[,KEY=VALUE...]:PATH, where a value may be in quotes.
  const std::regex remote(R"re((:?[^/:,]+)((?:,(?:[^:'"]|'[^']*'|"[^"]*")*)?)(:.*?/?)/*)re");
  std::smatch parts;
  local_ = !std::regex_match(root, parts, remote);
  std::error_code ignored;
  if (local_) {
    root_ = name_ =
        (std::filesystem::absolute(root, ignored) / "").lexically_normal().parent_path();
    return;
  }
  std::string path = parts[3];
  if (path.size() > 2 && path.ends_with('/')) path.pop_back();
  parameters_ = parts[2];
  name_ = parts.str(1) + path;
  root_ = parts.str(1) + parameters_ + path;
}

std::string Rclone::PathOf(const std::string& path) const {
  return root_ + (root_.ends_with(':') || root_.ends_with('/') || path.empty() ? "" : "/") + path;
}

// rclone would make the directories on whatever disk is under the mount point.
absl::Status Rclone::CheckMounted(const std::string& path) const {
  const std::string needed = PathOf(path.find('/') == std::string::npos ? "" : kOwnerFile);
  if (!local_ || access(needed.c_str(), F_OK) == 0) return absl::OkStatus();
  return Error(Code::kUnavailable, ErrnoError(errno, "cannot use " + needed).message(),
               "; make the archive's directory, or mount its disk");
}

absl::Status Rclone::Explain(const absl::Status& failure) const {
  if (failure.ok() || absl::IsCancelled(failure)) return failure;
  std::string text(failure.message());
  const std::regex secret(R"re(,\w*(?:key|secret|pass|token|sas|cred)\w*=['"]?([^,'"]+))re");
  const std::string escaped = absl::StrReplaceAll(parameters_, {{"\\", "\\\\"}, {"\"", "\\\""}});
  absl::StrReplaceAll({{parameters_, ""}, {escaped, ""}}, &text);
  for (std::sregex_iterator at(parameters_.begin(), parameters_.end(), secret), end; at != end;
       ++at)
    absl::StrReplaceAll({{at->str(1), "***"}}, &text);
  return Error(Code::kUnavailable, "the archive ", name_, " is unavailable: ", Printable(text));
}

absl::StatusOr<Subprocess::Ended> Rclone::Run(std::vector<std::string> words,
                                              absl::Duration silence,
                                              const std::function<absl::Status(Subprocess&)>& talk,
                                              const CancelCheck& cancel_check) {
  const bool reads = words[0] == "lsf" || words[0] == "cat";
  words.insert(words.begin(),
               {program_, "--ask-password=false", "--progress=false", "--stats=0", "--retries=1",
                "--low-level-retries=3", "--contimeout=10s", "--timeout=60s"});
  const CancelCheck go_on = [&] {
    if (stopped_) return absl::CancelledError("the server is stopping");
    return cancel_check ? cancel_check() : absl::OkStatus();
  };
  const auto process = Subprocess::Start(std::move(words), {silence, go_on});
  RETURN_IF_ERROR(Explain(process.status()));
  const absl::Status talked = talk ? talk(**process) : absl::OkStatus();
  // OutOfRange says that rclone has ended too soon. It may tell why.
  if (!absl::IsOutOfRange(talked)) RETURN_IF_ERROR(talked);
  absl::StatusOr<Subprocess::Ended> ended = (*process)->Finish();
  RETURN_IF_ERROR(Explain(ended.status()));
  if (ended->exit_status == 0 || (reads && ended->exit_status == kDirectoryNotFound)) {
    RETURN_IF_ERROR(talked);
    return ended;
  }
  const std::string line =
      std::regex_replace(ended->LastErrorLine(), std::regex(R"(^[\d/]+ [\d:]+ ([A-Z]+ ?: )?)"), "");
  return Explain(absl::UnavailableError(
      line.empty() ? absl::StrCat("rclone ended with status ", ended->exit_status)
                   : "rclone: " + line));
}

absl::StatusOr<Rclone::Sizes> Rclone::List(const std::string& directory,
                                           std::vector<std::string> flags) {
  RETURN_IF_ERROR(Explain(CheckMounted("")));
  flags.insert(flags.begin(), {"lsf", "--files-only", "--format=sp", "--separator=;"});
  flags.insert(flags.end(), {"--", PathOf(directory)});
  ASSIGN_OR_RETURN(const Subprocess::Ended ended, Run(std::move(flags), kWriteSilence));
  Sizes sizes;
  for (const absl::string_view line : absl::StrSplit(ended.output, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(';', 1));
    uint64_t size = 0;
    if (absl::SimpleAtoi(fields.first, &size)) sizes[directory + fields.second] = size;
  }
  return sizes;
}

absl::StatusOr<Rclone::Sizes> Rclone::ListAll() {
  return List("", {"--recursive", "--max-depth=2"});
}

absl::StatusOr<Rclone::Sizes> Rclone::ListOne(const std::string& path) {
  const size_t name = path.rfind('/') + 1;
  return List(path.substr(0, name), {"--include=/" + path.substr(name)});
}

absl::StatusOr<bool> Rclone::HasUndecryptableNames() {
  if (local_) return false;
  // From the top, since another password gives the path's directories other names.
  const std::string top = name_.substr(0, name_.find(':', 1)) + parameters_ + ":";
  absl::Status is_crypt =
      Run({"cryptdecode", "--reverse", "--", top, kOwnerFile}, kReadSilence).status();
  if (absl::IsCancelled(is_crypt)) return is_crypt;
  if (!is_crypt.ok()) return false;
  ASSIGN_OR_RETURN(const Subprocess::Ended ended,
                   Run({"lsf", "--log-level=DEBUG", "--log-file=", "--", top}, kWriteSilence));
  return absl::StrContains(ended.errors, "undecryptable");
}

absl::Status Rclone::Write(const std::string& path,
                           const std::function<absl::Status(const Put&)>& fill,
                           const CancelCheck& cancel_check) {
  RETURN_IF_ERROR(Explain(CheckMounted(path)));
  const auto talk = [&](Subprocess& process) {
    return fill([&](std::span<const std::byte> bytes) {
      const absl::StatusOr<size_t> taken = process.Write(bytes);
      RETURN_IF_ERROR(Explain(taken.status()));
      return *taken == bytes.size() ? absl::OkStatus() : absl::OutOfRangeError("rclone has ended");
    });
  };
  // Told no size, rclone compares the stream's checksum with the stored file's.
  const absl::Status status =
      Run({"rcat", "--", PathOf(path)}, kWriteSilence, talk, cancel_check).status();
  return absl::IsOutOfRange(status) ? Explain(status) : status;
}

absl::Status Rclone::Write(const std::string& path, absl::string_view text) {
  return Write(path, [&](const Put& put) { return put(BytesOfText(text)); }, {});
}

absl::Status Rclone::Sync() const {
  if (!local_) return absl::OkStatus();
  const Fd owner(open(PathOf(kOwnerFile).c_str(), O_RDONLY | O_CLOEXEC));
  if (owner.valid() && syncfs(owner.get()) == 0) return absl::OkStatus();
  return Explain(ErrnoError(errno, "cannot sync it"));
}

absl::Status Rclone::Read(const std::string& path, Range range,
                          const std::function<absl::Status(const Get&)>& take,
                          const CancelCheck& cancel_check) {
  RETURN_IF_ERROR(Explain(CheckMounted(path)));
  std::vector<std::string> words = {"cat", absl::StrCat("--offset=", range.begin)};
  if (range.end != UINT64_MAX) words.push_back(absl::StrCat("--count=", range.length()));
  words.insert(words.end(), {"--", PathOf(path)});
  const auto talk = [&](Subprocess& process) {
    return take([&](std::span<std::byte> bytes) -> absl::StatusOr<size_t> {
      absl::StatusOr<size_t> got = process.Read(bytes);
      RETURN_IF_ERROR(Explain(got.status()));
      return got;
    });
  };
  return Run(std::move(words), kReadSilence, talk, cancel_check).status();
}

absl::StatusOr<std::string> Rclone::Read(const std::string& path) {
  std::string text(64 * 1024, '\0');
  const auto take = [&](const Get& get) {
    ASSIGN_OR_RETURN(const size_t got, get(std::as_writable_bytes(std::span(text))));
    text.resize(got);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Read(path, {0, UINT64_MAX}, take, {}));
  return text;
}

absl::Status Rclone::RunOn(const std::vector<std::string>& paths, std::vector<std::string> words) {
  if (paths.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(Explain(CheckMounted(paths[0])));
  words.insert(words.begin() + 1,
               {"--files-from-raw=-", "--no-traverse", "--checkers=32", "--transfers=32", "--"});
  const auto talk = [&](Subprocess& process) {
    return Explain(process.Write(BytesOfText(absl::StrJoin(paths, "\n") + "\n")).status());
  };
  return Run(std::move(words), kWriteSilence, talk).status();
}

absl::Status Rclone::CopyTo(const std::string& directory, const std::vector<std::string>& paths) {
  return RunOn(paths, {"copy", root_, directory});
}

absl::Status Rclone::DeleteOne(const std::string& path) {
  return Run({"deletefile", "--", PathOf(path)}, kReadSilence).status();
}

absl::Status Rclone::Delete(const std::vector<std::string>& paths) {
  return RunOn(paths, {"delete", root_});
}

}  // namespace ckptd::server
