// Telling who a token belongs to, by a file that may change while ckptd runs.
#ifndef CKPTD_SERVER_CONTROL_TOKENS_H_
#define CKPTD_SERVER_CONTROL_TOKENS_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"
#include "common/net/file_stamp.h"
#include "server/control/token_file.h"

namespace ckptd::server {

// Thread-safe.
class Tokens {
 public:
  // With no path, everyone has every right.
  static absl::StatusOr<std::unique_ptr<Tokens>> Open(std::string path, Clock clock);

  // `authorization` is the call's header of that name. No error repeats any of it. Without
  // tokens, the caller is named `peer`.
  absl::StatusOr<std::shared_ptr<const Caller>> Identify(absl::string_view authorization,
                                                         const std::string& peer);
  // Reads the file if it has changed. One that cannot be read leaves the tokens as they were.
  absl::Status Refresh();
  // The file's key, as it is now. Until the file has had one, it is a key that no token names.
  std::string ServerKey();
  bool has_lasting_key();
  // True once after each change, when what it took away has stopped working.
  bool TakeChange();
  // Null if the token is not known.
  std::shared_ptr<const Caller> Find(const TokenHash& hash);

 private:
  Tokens(std::string path, Clock clock) : path_(std::move(path)), clock_(std::move(clock)) {}

  const std::string path_;
  const Clock clock_;
  absl::Mutex mutex_;
  FileStamp stamp_ ABSL_GUARDED_BY(mutex_){};
  std::optional<FileStamp> unreadable_ ABSL_GUARDED_BY(mutex_);  // That has been logged.
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  std::string key_ ABSL_GUARDED_BY(mutex_);
  bool lasting_key_ ABSL_GUARDED_BY(mutex_) = false;
  Callers entries_ ABSL_GUARDED_BY(mutex_);
  // An editor may empty the file before it fills it, so what it had stays good for a moment.
  Callers previous_ ABSL_GUARDED_BY(mutex_);
  absl::Time previous_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_TOKENS_H_
