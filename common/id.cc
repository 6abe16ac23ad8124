#include "common/id.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace ckptd {

Id Id::Random() {
  Id id;
  if (getentropy(id.bytes.data(), id.bytes.size()) != 0) {
    // Going on with ids that repeat would overwrite data.
    std::perror("ckpt: getentropy");
    std::abort();
  }
  return id;
}

std::optional<Id> Id::FromBytes(absl::string_view text) {
  Id id;
  if (text.size() != id.bytes.size()) return std::nullopt;
  std::ranges::copy(text, id.bytes.begin());
  return id;
}

std::optional<Id> Id::FromHex(absl::string_view text) {
  if (text.size() % 2 != 0 || !std::ranges::all_of(text, absl::ascii_isxdigit)) return std::nullopt;
  return FromBytes(absl::HexStringToBytes(text));
}

std::string Id::Hex() const { return absl::BytesToHexString(Bytes()); }

uint64_t RandomSeed() { return std::bit_cast<std::array<uint64_t, 2>>(Id::Random().bytes)[0]; }

}  // namespace ckptd
