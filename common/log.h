// Lines on standard error, with a time and a level. Control characters are escaped.
#ifndef CKPTD_COMMON_LOG_H_
#define CKPTD_COMMON_LOG_H_

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace ckptd {

enum class Level { kInfo, kWarning, kError };

void LogLine(Level level, absl::string_view line);

template <typename... Parts>
void Log(Level level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_LOG_H_
