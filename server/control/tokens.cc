#include "server/control/tokens.h"

#include <openssl/crypto.h>
#include <sys/stat.h>

#include <utility>

#include "absl/strings/strip.h"
#include "common/log.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

constexpr absl::Duration kEditingTime = absl::Seconds(1);

// It takes as long whichever entry matches, and however much of one.
std::shared_ptr<const Caller> Match(const Callers& entries, const TokenHash& hash) {
  const std::shared_ptr<const Caller>* found = nullptr;
  for (const std::shared_ptr<const Caller>& entry : entries) {
    if (CRYPTO_memcmp(entry->token.data(), hash.data(), hash.size()) == 0) found = &entry;
  }
  return found == nullptr ? nullptr : *found;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(std::string path, Clock clock) {
  std::unique_ptr<Tokens> tokens(new Tokens(std::move(path), std::move(clock)));
  if (tokens->path_.empty()) return tokens;
  const absl::MutexLock lock(&tokens->mutex_);
  tokens->stamp_ = tokens->StampNow();
  ASSIGN_OR_RETURN(tokens->entries_, ReadTokenFile(tokens->path_));
  return tokens;
}

Tokens::Stamp Tokens::StampNow() const {
  struct stat file{};
  if (stat(path_.c_str(), &file) != 0) return {};
  return {static_cast<int64_t>(file.st_ino), file.st_size, file.st_ctim.tv_sec,
          file.st_ctim.tv_nsec};
}

void Tokens::Refresh() {
  if (path_.empty()) return;
  const Stamp stamp = StampNow();
  const absl::MutexLock lock(&mutex_);
  if (stamp_ == stamp) return;
  absl::StatusOr<Callers> read = ReadTokenFile(path_);
  if (!read.ok()) {  // The cause may pass with no change to the file, so it is read again.
    if (std::exchange(unreadable_, stamp) == stamp) return;
    return Log(Level::kError, "the tokens stay as they were: ", read.status().message());
  }
  stamp_ = stamp;
  unreadable_.reset();
  changed_ = true;
  Log(Level::kInfo, "read ", read->size(), " tokens from ", path_);
  if (clock_() > previous_until_) {
    previous_ = std::move(entries_);
    previous_until_ = clock_() + kEditingTime;
  }
  entries_ = *std::move(read);
}

bool Tokens::TakeChange() {
  const absl::MutexLock lock(&mutex_);
  return clock_() > previous_until_ && std::exchange(changed_, false);
}

std::shared_ptr<const Caller> Tokens::Find(const TokenHash& hash) {
  const absl::MutexLock lock(&mutex_);
  const std::shared_ptr<const Caller> caller = Match(entries_, hash);
  return caller == nullptr && clock_() <= previous_until_ ? Match(previous_, hash) : caller;
}

absl::StatusOr<std::shared_ptr<const Caller>> Tokens::Identify(absl::string_view authorization) {
  if (path_.empty()) return anyone_;
  if (!absl::ConsumePrefix(&authorization, "Bearer ")) {
    return absl::PermissionDeniedError(
        "the server wants a token; give its file, or set CKPT_TOKEN_FILE");
  }
  const TokenHash hash = HashToken(authorization);
  if (std::shared_ptr<const Caller> caller = Find(hash)) return caller;
  Refresh();  // It may be new.
  if (std::shared_ptr<const Caller> caller = Find(hash)) return caller;
  return absl::PermissionDeniedError(
      "the server does not know the token; it may have been revoked");
}

}  // namespace ckptd::server
