// The settings of a --config file: lines of "name = value", and comments from "#".
#ifndef CKPTD_SERVER_CONFIG_FILE_H_
#define CKPTD_SERVER_CONFIG_FILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ckptd::server {

struct Setting {
  std::string flag;  // With its dashes.
  std::string value;
  std::string place;  // The file and the line, for messages.
};

// It does not know which names there are. A fault of the file is InvalidArgument.
absl::StatusOr<std::vector<Setting>> ReadConfigFile(const std::string& path);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONFIG_FILE_H_
