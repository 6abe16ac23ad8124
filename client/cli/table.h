// Columns of text, for people to read.
#ifndef CKPTD_CLIENT_CLI_TABLE_H_
#define CKPTD_CLIENT_CLI_TABLE_H_

#include <string>
#include <vector>

namespace ckptd::cli {

using Row = std::vector<std::string>;

// The last column may be anything; the others are padded.
std::string Table(const std::vector<Row>& rows);

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_TABLE_H_
