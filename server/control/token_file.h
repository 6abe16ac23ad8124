// The file of tokens. It has only their hashes, each on a line such as
//
//   trainer sha256:9f86...0a08 write=team/llama read=models
#ifndef CKPTD_SERVER_CONTROL_TOKEN_FILE_H_
#define CKPTD_SERVER_CONTROL_TOKEN_FILE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/control/caller.h"

namespace ckptd::server {

using Callers = std::vector<std::shared_ptr<const Caller>>;

// Tokens are 256 random bits, so a plain hash cannot be undone by guessing.
TokenHash HashToken(absl::string_view token);

// An error has the line's number and none of its text, which may be a token put there by mistake.
absl::StatusOr<Callers> ParseTokenFile(absl::string_view text);
absl::StatusOr<Callers> ReadTokenFile(const std::string& path);

// Makes a token, and adds it to the file, which need not exist.
absl::StatusOr<std::string> AddToken(const std::string& path, const Caller& caller);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_TOKEN_FILE_H_
