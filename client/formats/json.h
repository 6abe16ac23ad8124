// Reading JSON that people and other programs wrote, without building a tree of it. A tree can
// take 40 times the memory of its text.
#ifndef CKPTD_CLIENT_FORMATS_JSON_H_
#define CKPTD_CLIENT_FORMATS_JSON_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace ckptd::client {

// A value, or the end of an object or an array.
struct JsonToken {
  enum Kind { kObject, kArray, kEnd, kString, kCount, kNull, kOther };

  Kind kind;
  std::span<const std::string> path;  // The keys that lead to it. An array's are empty.
  absl::string_view text;             // Of a string, without escapes.
  uint64_t count = 0;                 // Of a whole number that is not negative.
  // Its place in the text. That of an object or an array is whole only at its end.
  size_t begin = 0;
  size_t end = 0;
};

// A part is valid only during the call. An error ends the walk.
using JsonVisitor = std::function<absl::Status(const JsonToken&)>;

enum class JsonDialect {
  kStrict,
  kPython,  // With NaN and Infinity, which Python reads and writes.
};

// Visits all that is within the object in `text`, which is UTF-8, in the order of the text.
absl::Status WalkJsonObject(absl::string_view text, JsonDialect dialect, const JsonVisitor& visit);

// For an index or a config, before it is read.
absl::Status CheckJsonFileSize(uint64_t bytes);

// In quotes, and with escapes. `text` must be UTF-8.
std::string JsonString(const std::string& text);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_JSON_H_
