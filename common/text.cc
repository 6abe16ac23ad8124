#include "common/text.h"

#include <array>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace ckptd {
namespace {

struct Character {
  size_t length = 0;  // 0: not valid UTF-8.
  uint32_t code = 0;
};

Character FirstCharacter(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {1, lead};
  const auto length = static_cast<size_t>(__builtin_clz(~(uint32_t{lead} << 24)));
  if (length < 2 || length > 4 || length > text.size()) return {};
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<uint8_t>(text[i]);
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3fU);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest[length] || code > 0x10ffff || surrogate) return {};
  return {length, code};
}

// Also those that break a line, or turn the text around.
bool IsControl(uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t length = FirstCharacter(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string HideTokens(absl::string_view text) {
  std::string out(text);
  for (size_t at = 0; (at = out.find(kTokenStart, at)) != std::string::npos;) {
    at += std::strlen(kTokenStart);
    const size_t digits = std::min(out.find_first_not_of("0123456789abcdef", at), out.size()) - at;
    if (digits >= 16) out.replace(at, digits, "...");
  }
  return out;
}

std::string Printable(absl::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto [length, code] = FirstCharacter(text);
    if (length == 0 || IsControl(code)) {
      absl::StrAppendFormat(&out, "\\x%02x", static_cast<uint8_t>(text[0]));
      text.remove_prefix(1);
    } else {
      out.append(text.data(), length);
      text.remove_prefix(length);
    }
  }
  return HideTokens(out);
}

std::string Quote(absl::string_view text) {
  constexpr size_t kLongest = 300;
  return absl::StrCat("\"", Printable(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...\"" : "\"");
}

std::string ListSome(std::span<const std::string> items, size_t total) {
  items = items.first(std::min(items.size(), kListed));
  std::string text = absl::StrJoin(items, ", ");
  if (total > items.size()) absl::StrAppend(&text, " and ", total - items.size(), " more");
  return text;
}

absl::StatusOr<absl::Duration> ParseTime(const std::string& text) {
  const std::string bare(absl::StripAsciiWhitespace(text));
  absl::Duration time;
  if ((absl::ParseDuration(bare, &time) || absl::ParseDuration(bare + "s", &time)) &&
      time >= absl::Milliseconds(1)) {
    return time;
  }
  return absl::InvalidArgumentError(Quote(text) + " is not a time such as 500ms, 60s or 5m");
}

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  const std::string number = absl::StrFormat("%.1f", value);
  return absl::StrCat(absl::StripSuffix(number, ".0"), " ", kUnits[unit]);
}

}  // namespace ckptd
