// Columns of text, for people to read.
#ifndef CKPTD_CLIENT_CLI_TABLE_H_
#define CKPTD_CLIENT_CLI_TABLE_H_

#include <string>
#include <vector>

namespace ckptd::cli {

using Row = std::vector<std::string>;

// Cells may hold any bytes, and are made Printable. All columns but the last are padded.
std::string Table(const std::vector<Row>& rows);

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_TABLE_H_
