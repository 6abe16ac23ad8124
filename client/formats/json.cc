#include "client/formats/json.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/status.h"
#include "common/text_file.h"

namespace ckptd::client {
namespace {

constexpr int kMaxDepth = 100;

// Copying or printing a value recurses. This is far quicker than a callback of the parser.
bool IsTooDeep(absl::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size() && depth <= kMaxDepth; ++at) {
    const char c = text[at];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++at;
    if (!quoted && (c == '[' || c == '{')) ++depth;
    if (!quoted && (c == ']' || c == '}')) --depth;
  }
  return depth > kMaxDepth;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(absl::string_view text) {
  const std::string decoded = DecodeText(text);
  if (IsTooDeep(decoded)) {
    return Error(Code::kInvalidArgument, "it is nested over ", kMaxDepth, " deep");
  }
  try {
    Json parsed = Json::parse(decoded);
    if (parsed.is_object()) return parsed;
    return absl::InvalidArgumentError("it is not a JSON object");
  } catch (const Json::exception& error) {
    absl::string_view why = error.what();
    why.remove_prefix(std::min(why.size(), why.find("] ") + 2));  // The library's own error id.
    return Error(Code::kInvalidArgument, "it is not JSON: ", why.substr(0, 200));
  }
}

}  // namespace ckptd::client
