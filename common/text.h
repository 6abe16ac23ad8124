// Putting users' names and sizes into messages, logs and terminals.
#ifndef CKPTD_COMMON_TEXT_H_
#define CKPTD_COMMON_TEXT_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace ckptd {

bool IsUtf8(absl::string_view text);

// Every token starts so, and goes on in hex.
inline constexpr char kTokenStart[] = "ckptd_token_";
// For a message that may quote a token that was typed in the wrong place.
std::string HideTokens(absl::string_view text);

// The text with no token, and with control characters and invalid UTF-8 written as escapes.
std::string Printable(absl::string_view text);

// Printable, in double quotes, and shortened if very long.
std::string Quote(absl::string_view text);

// The first few joined by commas, then "and N more" for the rest of `total`.
inline constexpr size_t kListed = 8;
std::string ListSome(std::span<const std::string> items, size_t total);

// Such as "17 B", "64 KiB" or "1.5 GiB".
std::string FormatBytes(uint64_t bytes);

// Such as "500ms" or "24h"; a bare number is seconds. At least a millisecond.
absl::StatusOr<absl::Duration> ParseTime(const std::string& text);

}  // namespace ckptd

#endif  // CKPTD_COMMON_TEXT_H_
