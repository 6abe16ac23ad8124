// The file of tokens. It has their hashes, and the key whose fingerprint they carry. The key is
// there so that a server never writes the file, and a cluster's nodes share nothing else.
//
//   private-key=MHcCAQEE...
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

struct TokenFile {
  Callers callers;
  std::string key;  // As in server_key.h, or empty.
};

// Tokens have 256 random bits, so a plain hash cannot be undone by guessing.
TokenHash HashToken(absl::string_view token);

// An error has the line's number and none of its text, which may be a token put there by mistake.
absl::StatusOr<TokenFile> ParseTokenFile(absl::string_view text);
absl::StatusOr<TokenFile> ReadTokenFile(const std::string& path);

// Makes a token, and adds it to the file, which need not exist. The first also adds the key.
absl::StatusOr<std::string> AddToken(const std::string& path, const Caller& caller);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_TOKEN_FILE_H_
