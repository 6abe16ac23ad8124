// Reading JSON files that people and other programs wrote.
#ifndef CKPTD_CLIENT_FORMATS_JSON_H_
#define CKPTD_CLIENT_FORMATS_JSON_H_

#include <nlohmann/json.hpp>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ckptd::client {

using Json = nlohmann::json;

// Takes UTF-8, with or without a byte order mark, and UTF-16 with one.
absl::StatusOr<Json> ParseJsonObject(absl::string_view text);

// Null if `object` is not one, or has no such member.
inline const Json& Member(const Json& object, const char* name) {
  static const auto* const null = new Json();
  const auto found = object.find(name);
  return found == object.end() ? *null : *found;
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_JSON_H_
