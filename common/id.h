// Random 128-bit ids: of stores, checkpoints, packs, sessions, tickets and attempts.
#ifndef CKPTD_COMMON_ID_H_
#define CKPTD_COMMON_ID_H_

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace ckptd {

struct Id {
  std::array<uint8_t, 16> bytes{};

  // From the kernel's generator, so it cannot be guessed.
  static Id Random();
  static std::optional<Id> FromBytes(absl::string_view text);
  static std::optional<Id> FromHex(absl::string_view text);

  std::string Bytes() const { return {bytes.begin(), bytes.end()}; }
  std::string Hex() const;

  auto operator<=>(const Id&) const = default;
};

uint64_t RandomSeed();

}  // namespace ckptd

#endif  // CKPTD_COMMON_ID_H_
