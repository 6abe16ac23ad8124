#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>

#include "absl/strings/str_replace.h"
#include "common/text.h"

namespace ckptd {
namespace {

std::atomic<bool> log_as_json = false;

// Not in spdlog's registry, which belongs to the host program, and never destroyed, since exit
// handlers log.
spdlog::logger& TheLogger() {
  static auto* const logger =
      new spdlog::logger("ckpt", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

std::string JsonString(absl::string_view text) {
  return '"' + absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}}) + '"';
}

}  // namespace

LogField::LogField(const char* key, absl::string_view text) : name(key), json(JsonString(text)) {}

void LogAsJson() {
  TheLogger().set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})",
                          spdlog::pattern_time_type::utc);
  log_as_json = true;
}

bool LogsAsJson() { return log_as_json; }

void LogLine(Level level, absl::string_view line, std::initializer_list<LogField> fields) {
  std::string text = log_as_json ? JsonString(line) : Printable(line);
  for (const LogField& field : fields) {
    if (log_as_json) absl::StrAppend(&text, ",\"", field.name, "\":", field.json);
  }
  const spdlog::level::level_enum severity = level == Level::kInfo      ? spdlog::level::info
                                             : level == Level::kWarning ? spdlog::level::warn
                                                                        : spdlog::level::err;
  TheLogger().log(severity, spdlog::string_view_t(text));
}

}  // namespace ckptd
