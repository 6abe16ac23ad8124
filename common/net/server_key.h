// The private key of a server that has tokens and no certificate. Clients know the server by the
// key's fingerprint, which ends each token. So its certificate needs no name, signer or renewal.
#ifndef CKPTD_COMMON_NET_SERVER_KEY_H_
#define CKPTD_COMMON_NET_SERVER_KEY_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct x509_st;

namespace ckptd {

// Between a token's random part and the fingerprint.
inline constexpr char kFingerprintMark = '.';

// A key is P-256, in DER and then base64.
absl::StatusOr<std::string> NewServerKey();

struct SelfSigned {
  std::string certificate;  // PEM.
  std::string key;          // PEM.
};

absl::StatusOr<SelfSigned> SelfSign(absl::string_view key);
// Whether SelfSign seems to have made it. That is for messages only, since anyone can.
bool LooksSelfSigned(const x509_st* certificate);

// A fingerprint is the SHA-256 of a SubjectPublicKeyInfo, in hex. Each gives "" for bad input.
std::string FingerprintOfKey(absl::string_view key);
std::string FingerprintOfCertificate(const x509_st* certificate);
std::string FingerprintOfPem(absl::string_view certificate);
std::string FingerprintInToken(absl::string_view token);

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_SERVER_KEY_H_
