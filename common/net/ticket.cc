#include "common/net/ticket.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <atomic>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/id.h"

namespace ckptd {

std::string HmacSha256(absl::string_view key, absl::string_view bytes) {
  std::string proof(32, '\0');
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
           reinterpret_cast<uint8_t*>(proof.data()), nullptr) == nullptr) {
    return Id::Random().Hex();  // Which nothing matches.
  }
  return proof;
}

std::string MakeTicket(absl::string_view key, uint64_t serial) {
  const absl::string_view number(reinterpret_cast<const char*>(&serial), sizeof(serial));
  return absl::StrCat(key.substr(0, kTicketIdBytes), number, HmacSha256(key, number).substr(0, 16));
}

std::string NextTicket(absl::string_view key) {
  static std::atomic<uint64_t> serial = 0;
  return MakeTicket(key, ++serial);
}

}  // namespace ckptd
