#include "server/control/token_file.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/fd.h"
#include "common/id.h"
#include "common/log.h"
#include "common/names.h"
#include "common/net/server_key.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd::server {
namespace {

constexpr char kHashStart[] = "sha256:";
constexpr char kKeyStart[] = "private-key=";

absl::Status CheckTokenName(absl::string_view name) {
  if (absl::StartsWith(name, kTokenStart)) {
    return Error(Code::kInvalidArgument, "a name must not start with ", kTokenStart,
                 ", as a token does; the file takes only a token's hash");
  }
  if (CheckRunName(name).ok()) return absl::OkStatus();
  return absl::InvalidArgumentError("the name must be one that a run could have, with no spaces");
}

absl::StatusOr<Caller> ParseLine(const std::vector<absl::string_view>& words) {
  RETURN_IF_ERROR(CheckTokenName(words[0]));
  Caller caller{.name = std::string(words[0])};
  absl::string_view hex = words.size() > 1 ? words[1] : "";
  if (!absl::ConsumePrefix(&hex, kHashStart) || hex.size() != 2 * caller.token.size() ||
      !std::ranges::all_of(hex, absl::ascii_isxdigit)) {
    return Error(Code::kInvalidArgument, "after the name must come ", kHashStart,
                 " and 64 hex digits; \"ckptd token\" writes such a line");
  }
  std::ranges::copy(absl::HexStringToBytes(hex), caller.token.begin());
  if (words.size() == 2) return absl::InvalidArgumentError("it gives no read= or write= right");

  for (size_t at = 2; at < words.size(); ++at) {
    absl::string_view word = words[at];
    const bool write = absl::ConsumePrefix(&word, "write=");
    const bool known = write || absl::ConsumePrefix(&word, "read=");
    const absl::StatusOr<std::string> prefix = ParsePrefix(word);
    if (!known || !prefix.ok()) {
      return Error(Code::kInvalidArgument, "word ", at + 1,
                   " is not read=PREFIX or write=PREFIX, with a run's name or /");
    }
    (write ? caller.writes : caller.reads).push_back(*prefix);
  }
  return caller;
}

std::string LineFor(const Caller& caller, const TokenHash& hash) {
  std::string line = absl::StrCat(caller.name, " ", kHashStart,
                                  absl::BytesToHexString(std::string(hash.begin(), hash.end())));
  for (const std::string& one : caller.writes) line += " write=" + (one.empty() ? "/" : one);
  for (const std::string& one : caller.reads) line += " read=" + (one.empty() ? "/" : one);
  return line + "\n";
}

absl::Status TakeKey(absl::string_view word, TokenFile& file) {
  if (!file.key.empty()) return absl::InvalidArgumentError("an earlier line has a private key too");
  file.key = std::string(absl::StripPrefix(word, kKeyStart));
  if (!FingerprintOfKey(file.key).empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the private key is damaged; restore its line, or delete it and make every token anew");
}

// Before a key goes in.
absl::Status KeepOthersOut(const Fd& fd, const std::string& path) {
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return ErrnoError(errno, "cannot examine " + Quote(path));
  if ((file.st_mode & S_IRWXO) == 0) return absl::OkStatus();
  if (fchmod(fd.get(), file.st_mode & (S_IRWXU | S_IRWXG)) != 0)
    return ErrnoError(errno, "cannot keep other users from reading " + Quote(path));
  Log(Level::kWarning, Quote(path),
      " now holds the server's private key, so only its owner and group may read it; see that "
      "ckptd's user is one of them");
  return absl::OkStatus();
}

}  // namespace

TokenHash HashToken(absl::string_view token) {
  TokenHash hash{};
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), hash.data());
  return hash;
}

absl::StatusOr<TokenFile> ParseTokenFile(absl::string_view text) {
  TokenFile file;
  std::set<TokenHash> hashes;
  int number = 0;
  const char end_of_line = absl::StrContains(text, '\n') ? '\n' : '\r';
  for (const absl::string_view line : absl::StrSplit(text, end_of_line)) {
    const std::string where = absl::StrCat("line ", ++number);
    const std::vector<absl::string_view> words =
        absl::StrSplit(line.substr(0, line.find('#')), absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty()) continue;
    if (words.size() == 1 && absl::StartsWith(words[0], kKeyStart)) {
      RETURN_IF_ERROR(Annotate(TakeKey(words[0], file), where));
      continue;
    }
    absl::StatusOr<Caller> entry = ParseLine(words);
    RETURN_IF_ERROR(Annotate(entry.status(), where));
    if (!hashes.insert(entry->token).second) {
      return Error(Code::kInvalidArgument, where, ": an earlier line has the same hash");
    }
    file.callers.push_back(std::make_shared<const Caller>(*std::move(entry)));
  }
  return file;
}

absl::StatusOr<TokenFile> ReadTokenFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<TokenFile> file = ParseTokenFile(text);
  return file.ok() ? file : Annotate(file.status(), Quote(path));
}

absl::StatusOr<std::string> AddToken(const std::string& path, const Caller& caller) {
  RETURN_IF_ERROR(CheckTokenName(caller.name));
  // In place, so that the file keeps its owner and mode.
  const Fd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  if (!fd.valid() || flock(fd.get(), LOCK_EX) != 0) {
    const int error = errno;
    const absl::Status failure = ErrnoError(error, "cannot open " + Quote(path));
    const bool lasting = error == EACCES || error == EROFS || error == ENOENT || error == EISDIR;
    return lasting ? absl::InvalidArgumentError(failure.message()) : failure;
  }
  ASSIGN_OR_RETURN(TokenFile file, ReadTokenFile(path));
  if (std::ranges::any_of(file.callers,
                          [&](const auto& one) { return one->name == caller.name; })) {
    return Error(Code::kAlreadyExists, Quote(path), " has a token named ", Quote(caller.name),
                 "; take another name, or delete its line first");
  }

  ASSIGN_OR_RETURN(const std::string old, ReadTextFile(path));
  std::string text = old;
  if (!absl::StrContains(text, '\n')) std::ranges::replace(text, '\r', '\n');
  if (!text.empty() && text.back() != '\n') text += '\n';
  if (file.key.empty()) {
    RETURN_IF_ERROR(KeepOthersOut(fd, path));
    ASSIGN_OR_RETURN(file.key, NewServerKey());
    absl::StrAppend(&text, kKeyStart, file.key, "\n");
  }
  std::string token = kTokenStart + Id::Random().Hex() + Id::Random().Hex() + kFingerprintMark +
                      FingerprintOfKey(file.key);
  text += LineFor(caller, HashToken(token));
  // With the space taken first, a full disk leaves no half of a line.
  const auto size = static_cast<off_t>(text.size());
  const bool room = fallocate(fd.get(), FALLOC_FL_KEEP_SIZE, 0, size) == 0 || errno == EOPNOTSUPP;
  if (!room || write(fd.get(), text.data(), text.size()) != size ||
      ftruncate(fd.get(), size) != 0 || fsync(fd.get()) != 0) {
    return ErrnoError(errno, "cannot write " + Quote(path));
  }
  return token;
}

}  // namespace ckptd::server
