#include "client/formats/json.h"

#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// Stops at the first fault, which the parser then reports.
std::string FromUtf16(std::string text) {
  std::string converted(2 * text.size(), '\0');
  char* in = text.data();
  char* out = converted.data();
  size_t in_left = text.size();
  size_t out_left = converted.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return text;
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  converted.resize(converted.size() - out_left);
  return converted;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(absl::string_view text) {
  std::string converted;
  if (absl::StartsWith(text, "\xff\xfe") || absl::StartsWith(text, "\xfe\xff")) {
    text = converted = FromUtf16(std::string(text));
  }
  try {
    Json parsed = Json::parse(text.begin(), text.end());
    if (parsed.is_object()) return parsed;
    return absl::InvalidArgumentError("it is not a JSON object");
  } catch (const Json::exception& error) {
    absl::string_view why = error.what();
    why.remove_prefix(std::min(why.size(), why.find("] ") + 2));  // The library's own error id.
    return Error(Code::kInvalidArgument, "it is not JSON: ", why.substr(0, 200));
  }
}

}  // namespace ckptd::client
