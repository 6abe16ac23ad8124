#include "server/control/tokens.h"

#include <openssl/crypto.h>

#include <utility>

#include "absl/strings/strip.h"
#include "common/log.h"
#include "common/net/server_key.h"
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
  tokens->stamp_ = StampOf(tokens->path_);
  ASSIGN_OR_RETURN(TokenFile file, ReadTokenFile(tokens->path_));
  tokens->entries_ = std::move(file.callers);
  tokens->lasting_key_ = !file.key.empty();
  ASSIGN_OR_RETURN(tokens->key_, file.key.empty() ? NewServerKey() : file.key);
  return tokens;
}

absl::Status Tokens::Refresh() {
  if (path_.empty()) return absl::OkStatus();
  const FileStamp stamp = StampOf(path_);
  const absl::MutexLock lock(&mutex_);
  if (stamp_ == stamp) return absl::OkStatus();
  absl::StatusOr<TokenFile> read = ReadTokenFile(path_);
  if (!read.ok()) {  // The cause may pass with no change to the file, so it is read again.
    if (std::exchange(unreadable_, stamp) != stamp)
      Log(Level::kError, "the tokens stay as they were: ", read.status().message());
    return read.status();
  }
  stamp_ = stamp;
  unreadable_.reset();
  changed_ = true;
  Log(Level::kInfo, "read ", read->callers.size(), " tokens from ", path_);
  if (clock_() > previous_until_) {
    previous_ = std::move(entries_);
    previous_until_ = clock_() + kEditingTime;
  }
  entries_ = std::move(read->callers);
  if (!read->key.empty()) {
    key_ = std::move(read->key);
    lasting_key_ = true;
  }
  return absl::OkStatus();
}

std::string Tokens::ServerKey() {
  Refresh().IgnoreError();
  const absl::MutexLock lock(&mutex_);
  return key_;
}

bool Tokens::has_lasting_key() {
  const absl::MutexLock lock(&mutex_);
  return lasting_key_;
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

absl::StatusOr<std::shared_ptr<const Caller>> Tokens::Identify(absl::string_view authorization,
                                                               const std::string& peer) {
  if (path_.empty()) {
    auto caller = std::make_shared<Caller>(Caller::Anyone());
    caller->name = peer;
    return caller;
  }
  if (!absl::ConsumePrefix(&authorization, "Bearer ")) {
    return absl::PermissionDeniedError(
        "the server wants a token; give its file, or set CKPT_TOKEN_FILE");
  }
  const TokenHash hash = HashToken(authorization);
  if (std::shared_ptr<const Caller> caller = Find(hash)) return caller;
  const absl::Status refreshed = Refresh();  // It may be new.
  if (std::shared_ptr<const Caller> caller = Find(hash)) return caller;
  if (absl::IsUnavailable(refreshed)) {
    return absl::UnavailableError("the server cannot read its tokens just now; try again");
  }
  return absl::PermissionDeniedError(
      "the server does not know the token; it may have been revoked");
}

}  // namespace ckptd::server
