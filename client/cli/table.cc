#include "client/cli/table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/text.h"

namespace ckptd::cli {

std::string Table(const std::vector<Row>& rows) {
  std::vector<int> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()) + 2);
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) absl::StrAppendFormat(&line, "%-*s", widths[i], row[i]);
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(Printable(line)), "\n");
  }
  return text;
}

}  // namespace ckptd::cli
