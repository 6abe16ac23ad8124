#include "common/ticket.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <array>
#include <atomic>
#include <string>

#include "absl/strings/str_cat.h"

namespace ckptd {

std::string MakeTicket(absl::string_view key, uint64_t serial) {
  const absl::string_view number(reinterpret_cast<const char*>(&serial), sizeof(serial));
  std::array<char, EVP_MAX_MD_SIZE> proof{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const uint8_t*>(number.data()), number.size(),
           reinterpret_cast<uint8_t*>(proof.data()), nullptr) == nullptr) {
    return "";
  }
  return absl::StrCat(key.substr(0, kTicketIdBytes), number, absl::string_view(proof.data(), 16));
}

std::string NextTicket(absl::string_view key) {
  static std::atomic<uint64_t> serial = 0;
  return MakeTicket(key, ++serial);
}

}  // namespace ckptd
