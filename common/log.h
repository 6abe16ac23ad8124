// Lines on standard error, with a time and a level. Control characters are escaped.
#ifndef CKPTD_COMMON_LOG_H_
#define CKPTD_COMMON_LOG_H_

#include <cstdint>
#include <initializer_list>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace ckptd {

enum class Level { kInfo, kWarning, kError };

// Something that the message says, for programs to find. Only JSON lines have it.
struct LogField {
  LogField(const char* key, absl::string_view text);
  LogField(const char* key, int64_t number) : name(key), json(std::to_string(number)) {}

  const char* name;
  std::string json;
};

// From now on, each line is a JSON object.
void LogAsJson();
bool LogsAsJson();

void LogLine(Level level, absl::string_view line, std::initializer_list<LogField> fields = {});

template <typename... Parts>
void Log(Level level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_LOG_H_
