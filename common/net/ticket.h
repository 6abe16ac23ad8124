// The tickets that admit data links. A session has one key, which is an id and a secret, and makes
// a new ticket from it for each link. So whoever sees a ticket on the wire cannot use it again, nor
// make another.
#ifndef CKPTD_COMMON_NET_TICKET_H_
#define CKPTD_COMMON_NET_TICKET_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace ckptd {

inline constexpr size_t kTicketIdBytes = 16;

std::string HmacSha256(absl::string_view key, absl::string_view bytes);

// The key's id, the serial number, and the first 16 bytes of the number's HMAC-SHA256.
std::string MakeTicket(absl::string_view key, uint64_t serial);

// With a serial number above any that this process has used.
std::string NextTicket(absl::string_view key);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_TICKET_H_
