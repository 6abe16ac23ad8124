#include "server/catalog/audit_log.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/log.h"

namespace ckptd::server {

std::string WriterOf(const v1::Summary& summary) {
  const std::string name = summary.writer().empty() ? "an unknown writer" : summary.writer();
  return summary.origin().empty() ? name : absl::StrCat(name, " (", summary.origin(), ")");
}

void LogRemoval(const Removal& removal) {
  const v1::Summary& summary = removal.summary;
  const std::string id = absl::BytesToHexString(summary.id());
  LogLine(
      Level::kInfo,
      absl::StrCat("checkpoint ", id, " of ", summary.run().empty() ? "?" : summary.run(), "@",
                   summary.step(), removal.keep_files ? " was set aside by " : " was removed by ",
                   removal.who, ": ", removal.why),
      {{"event", removal.keep_files ? "set_aside" : "removed"},
       {"checkpoint", id},
       {"run", summary.run()},
       {"step", summary.step()},
       {"who", removal.who},
       {"why", removal.why}});
}

void LogPin(const std::string& run, int64_t step, bool pinned, const std::string& who) {
  const char* event = pinned ? "pinned" : "unpinned";
  LogLine(Level::kInfo, absl::StrCat(run, "@", step, " was ", event, " by ", who, ": on request"),
          {{"event", event}, {"run", run}, {"step", step}, {"who", who}, {"why", "on request"}});
}

}  // namespace ckptd::server
