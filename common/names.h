// The rules for run names, tensor names, addresses and URLs.
#ifndef CKPTD_COMMON_NAMES_H_
#define CKPTD_COMMON_NAMES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.h"
#include "common/status.h"

namespace ckptd {

// Parts joined by "/". Each is UTF-8 without spaces, control characters, "@", "?", "#" or "\",
// and is neither empty, "." nor "..".
absl::Status CheckRunName(absl::string_view run);

// A prefix is a run's name, and covers that run and those under it. The empty one, which is typed
// as "/", covers all.
absl::StatusOr<std::string> ParsePrefix(absl::string_view text);
bool Covers(absl::string_view prefix, absl::string_view run);

// A tensor or blob may have any UTF-8 name within the length limit, the empty one too.
absl::Status CheckEntryName(absl::string_view name);

// Those of one checkpoint's metrics. Each is UTF-8 without control characters, and not empty.
absl::Status CheckMetricNames(const std::vector<std::string>& names);

struct HostPort {
  std::string host;  // An IPv6 address has no brackets here.
  uint16_t port = kDefaultPort;

  std::string ToString() const;
  bool operator==(const HostPort&) const = default;
};

// HOST, HOST:PORT, [IPV6] or [IPV6]:PORT.
absl::StatusOr<HostPort> ParseHostPort(absl::string_view text);

// The name of a folder's one run.
inline constexpr char kFolderRun[] = "default";
// The file that makes a directory a store.
inline constexpr char kIdentityFile[] = "ckptd.json";

// ckpt://HOST[:PORT][,HOST[:PORT]...][/RUN[@STEP]], or FOLDER[@STEP].
struct Url {
  std::vector<HostPort> servers;  // Several are nodes of one cluster.
  std::string run;                // Empty if the URL names only the server.
  std::optional<int64_t> step;
  std::string folder{};  // Absolute. Its server is on loopback, at a port that is not known yet.

  std::string ToString() const;
};

absl::StatusOr<Url> ParseUrl(absl::string_view text);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NAMES_H_
