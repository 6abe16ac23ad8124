#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>

#include "common/text.h"

namespace ckptd {

void LogLine(Level level, absl::string_view line) {
  // Not in spdlog's registry, which belongs to the host program, and never destroyed, since exit
  // handlers log.
  static auto* const logger =
      new spdlog::logger("ckpt", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  const spdlog::level::level_enum severity = level == Level::kInfo      ? spdlog::level::info
                                             : level == Level::kWarning ? spdlog::level::warn
                                                                        : spdlog::level::err;
  logger->log(severity, spdlog::string_view_t(Printable(line)));
}

}  // namespace ckptd
