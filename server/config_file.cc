#include "server/config_file.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd::server {
namespace {

// A "#" within a word, or within quotes, is no comment.
absl::StatusOr<absl::string_view> ValueIn(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (absl::StartsWith(text, "\"") || absl::StartsWith(text, "'")) {
    const size_t end = text.find(text[0], 1);
    if (end == absl::string_view::npos)
      return absl::InvalidArgumentError("its quote is not closed");
    const absl::string_view rest = absl::StripAsciiWhitespace(text.substr(end + 1));
    if (rest.empty() || rest[0] == '#') return text.substr(1, end - 1);
    return absl::InvalidArgumentError("there is more after its closing quote");
  }
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '#' && (at == 0 || absl::ascii_isspace(text[at - 1])))
      text = text.substr(0, at);
  }
  return absl::StripTrailingAsciiWhitespace(text);
}

}  // namespace

absl::StatusOr<std::vector<Setting>> ReadConfigFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}, {"\u00a0", " "}}, &text);
  std::vector<Setting> settings;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = absl::StrCat(path, ", line ", ++number);
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#') continue;
    const size_t equals = line.find('=');
    if (equals == 0 || equals == absl::string_view::npos || absl::StrContains(line, '\0')) {
      return Error(Code::kInvalidArgument, place, ": ", Quote(line), " is not NAME = VALUE");
    }
    const std::string name =
        absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripPrefix(
                                absl::StripAsciiWhitespace(line.substr(0, equals)), "--")),
                            {{"_", "-"}});
    const absl::StatusOr<absl::string_view> value = ValueIn(line.substr(equals + 1));
    RETURN_IF_ERROR(Annotate(value.status(), absl::StrCat(place, ": ", name)));
    if (value->empty()) return Error(Code::kInvalidArgument, place, ": ", name, " has no value");
    settings.push_back({"--" + name, std::string(*value), place});
  }
  return settings;
}

}  // namespace ckptd::server
