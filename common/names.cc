#include "common/names.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/local_user.h"
#include "common/text.h"

namespace ckptd {
namespace {

constexpr absl::string_view kScheme = "ckpt://";

// Digits only: no sign and no spaces.
std::optional<int64_t> ParseCount(absl::string_view text) {
  int64_t value = 0;
  if (!std::ranges::all_of(text, absl::ascii_isdigit) || !absl::SimpleAtoi(text, &value)) {
    return std::nullopt;
  }
  return value;
}

absl::StatusOr<Url> ParseAfterScheme(absl::string_view text) {
  const size_t slash = std::min(text.find('/'), text.size());
  if (absl::StrContains(text.substr(0, slash), '@')) {
    return absl::InvalidArgumentError("a step needs a run before it");
  }
  if (absl::StrContains(text, absl::StrCat(",", kScheme))) {
    return absl::InvalidArgumentError("write several nodes as ckpt://A,B/RUN");
  }
  Url url;
  for (const absl::string_view one : absl::StrSplit(text.substr(0, slash), ',')) {
    ASSIGN_OR_RETURN(const HostPort server, ParseHostPort(absl::StripAsciiWhitespace(one)));
    if (server.port == 0) return absl::InvalidArgumentError("the port cannot be 0");
    if (std::ranges::count(url.servers, server) == 0) url.servers.push_back(server);
  }
  absl::string_view path = text.substr(std::min(slash + 1, text.size()));
  if (path.empty()) return url;

  if (const size_t at = path.find('@'); at != absl::string_view::npos) {
    url.step = ParseCount(path.substr(at + 1));
    if (!url.step) {
      return Error(Code::kInvalidArgument, "the step ", Quote(path.substr(at + 1)),
                   " is not a whole number from 0 to 2^63-1; leave it out for the latest");
    }
    path = path.substr(0, at);
  }
  url.run = std::string(absl::StripSuffix(path, "/"));
  RETURN_IF_ERROR(CheckRunName(url.run));
  return url;
}

bool IsPath(absl::string_view text) {
  const absl::string_view first = text.substr(0, text.find_first_of("/@"));
  return absl::StartsWith(text, "/") || first == "." || first == ".." ||
         absl::StartsWith(text, "~");
}

// A folder's name may have an "@" in it too.
std::optional<int64_t> StepAtEnd(absl::string_view path) {
  const size_t at = path.rfind('@');
  return at == absl::string_view::npos ? std::nullopt : ParseCount(path.substr(at + 1));
}

bool EndsLikeAStep(absl::string_view path) {
  return StepAtEnd(path) || absl::EndsWith(path, "@latest") || absl::EndsWith(path, "@best");
}

absl::StatusOr<Url> ParseFolder(absl::string_view text) {
  Url url{.servers = {{"127.0.0.1", 0}}, .run = kFolderRun, .step = StepAtEnd(text)};
  if (!url.step && EndsLikeAStep(text)) {
    return absl::InvalidArgumentError(
        "a step is a number; leave it out for the latest. If that is the folder's name, end it "
        "with a slash");
  }
  std::string path(url.step ? text.substr(0, text.rfind('@')) : text);
  if (path.starts_with('~')) {
    const size_t slash = std::min(path.find('/'), path.size());
    ASSIGN_OR_RETURN(const std::string home, HomeOf(path.substr(1, slash - 1)));
    path.replace(0, slash, home);
  }
  std::error_code error;
  std::filesystem::path folder;
  // A ".." stays, since the part before it may be a link.
  for (const std::filesystem::path& part : std::filesystem::absolute(path, error)) {
    if (!part.empty() && part != ".") folder /= part;
  }
  if (error) return ErrnoError(error.value(), "cannot tell the current directory");
  url.folder = folder;
  return url;
}

}  // namespace

absl::Status CheckRunName(absl::string_view run) {
  const auto bad = [&](absl::string_view why) {
    return Error(Code::kInvalidArgument, "the run name ", Quote(run), " ", why);
  };
  if (run.empty()) return bad("is empty");
  if (run.size() > kMaxRunNameBytes) {
    return bad(absl::StrCat("is longer than ", kMaxRunNameBytes, " bytes"));
  }
  if (HideTokens(run) != run) return bad("looks like a token");
  if (Printable(run) != run) return bad("has a control character or is not UTF-8");
  if (const size_t at = run.find_first_of(" @?#\\"); at != absl::string_view::npos) {
    return bad(absl::StrCat("may not contain ", Quote(run.substr(at, 1))));
  }
  for (const absl::string_view part : absl::StrSplit(run, '/')) {
    if (part.empty() || part == "." || part == "..") {
      return bad(R"(has a part that is empty, "." or "..")");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ParsePrefix(absl::string_view text) {
  if (text == "/") return "";
  const absl::string_view prefix = absl::StripSuffix(absl::StripPrefix(text, "/"), "/");
  RETURN_IF_ERROR(CheckRunName(prefix));
  if (absl::EndsWith(prefix, "*")) {
    return Error(Code::kInvalidArgument, "the prefix ", Quote(text),
                 R"( ends with "*"; a prefix covers all under it as it is, and "/" covers all)");
  }
  return std::string(prefix);
}

bool Covers(absl::string_view prefix, absl::string_view run) {
  return prefix.empty() || (absl::ConsumePrefix(&run, prefix) && (run.empty() || run[0] == '/'));
}

absl::Status CheckEntryName(absl::string_view name) {
  if (name.size() > kMaxNameBytes) {
    return Error(Code::kInvalidArgument, "the name is longer than ", kMaxNameBytes, " bytes");
  }
  return IsUtf8(name) ? absl::OkStatus() : absl::InvalidArgumentError("the name is not UTF-8");
}

absl::Status CheckMetricNames(const std::vector<std::string>& names) {
  if (names.size() > kMaxMetrics) {
    return Error(Code::kInvalidArgument, "there are ", names.size(), " metrics; the most is ",
                 kMaxMetrics);
  }
  for (const std::string& name : names) {
    if (name.empty() || name.size() > kMaxMetricNameBytes || Printable(name) != name) {
      return Error(Code::kInvalidArgument, "the metric's name ", Quote(name), " must be 1 to ",
                   kMaxMetricNameBytes, " bytes of UTF-8, with no control character");
    }
    if (std::ranges::count(names, name) > 1)
      return Error(Code::kInvalidArgument, "the metric ", Quote(name), " is given twice");
  }
  return absl::OkStatus();
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<HostPort> ParseHostPort(absl::string_view text) {
  const bool bracketed = absl::ConsumePrefix(&text, "[");
  const size_t end = std::min(text.find(bracketed ? ']' : ':'), text.size());
  const absl::string_view host = text.substr(0, end);
  absl::string_view rest = text.substr(end);
  if (bracketed ? !absl::ConsumePrefix(&rest, "]") : std::ranges::count(rest, ':') > 1) {
    return absl::InvalidArgumentError("write an IPv6 address as [ADDRESS] or [ADDRESS]:PORT");
  }
  if (host.empty()) return absl::InvalidArgumentError("the host is missing");
  if (std::ranges::all_of(host, absl::ascii_isdigit)) {
    return Error(Code::kInvalidArgument, Quote(host), " is a number, not a host; write HOST:PORT");
  }
  if (bracketed && !absl::StrContains(host, ':')) {
    return absl::InvalidArgumentError("only an IPv6 address goes in brackets");
  }
  const absl::string_view marks = bracketed ? ".-_:%" : ".-_";
  if (!std::ranges::all_of(
          host, [&](char c) { return absl::ascii_isalnum(c) || absl::StrContains(marks, c); })) {
    return Error(Code::kInvalidArgument, Quote(host), " is not a host name or address");
  }
  HostPort result{.host = std::string(host)};
  if (rest.empty()) return result;
  const int64_t port = absl::ConsumePrefix(&rest, ":") ? ParseCount(rest).value_or(-1) : -1;
  if (port < 0 || port > UINT16_MAX) {
    return Error(Code::kInvalidArgument, "the port ", Quote(rest), " is not a number up to 65535");
  }
  result.port = static_cast<uint16_t>(port);
  return result;
}

std::string Url::ToString() const {
  if (!folder.empty()) {
    const bool needs_slash = EndsLikeAStep(folder) || absl::ascii_isspace(folder.back());
    return absl::StrCat(folder, needs_slash ? "/" : "", step ? absl::StrCat("@", *step) : "");
  }
  std::string text(kScheme);
  for (const HostPort& server : servers) {
    absl::StrAppend(&text, &server == servers.data() ? "" : ",", server.ToString());
  }
  if (!run.empty()) absl::StrAppend(&text, "/", run);
  if (step) absl::StrAppend(&text, "@", *step);
  return text;
}

absl::StatusOr<Url> ParseUrl(absl::string_view text) {
  // A URL that came from a file or a variable often ends in a line break.
  text = absl::StripAsciiWhitespace(text);
  absl::StatusOr<Url> url = absl::InvalidArgumentError(
      "expected ckpt://HOST[:PORT]/RUN, or a folder's path that starts with /, ./, ../ or ~");
  if (absl::StartsWithIgnoreCase(text, kScheme))
    url = ParseAfterScheme(text.substr(kScheme.size()));
  if (IsPath(text)) url = ParseFolder(text);
  if (!url.ok()) return Annotate(url.status(), absl::StrCat("bad URL ", Quote(text)));
  return url;
}

}  // namespace ckptd
