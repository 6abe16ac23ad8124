#include "common/net/server_key.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <openssl/x509.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/status.h"

namespace ckptd {
namespace {

constexpr char kSelfSignedName[] = "self-signed.ckptd";

// Null if it is none.
std::shared_ptr<EVP_PKEY> DecodeKey(absl::string_view key) {
  std::string der;
  if (!absl::Base64Unescape(key, &der)) return nullptr;
  const auto* at = reinterpret_cast<const uint8_t*>(der.data());
  EVP_PKEY* decoded = d2i_PrivateKey(EVP_PKEY_EC, nullptr, &at, std::ssize(der));
  ERR_clear_error();
  return {decoded, EVP_PKEY_free};
}

// What `write` puts into a BIO, or "" if it fails.
template <typename Write>
std::string Written(Write write) {
  const std::shared_ptr<BIO> memory(BIO_new(BIO_s_mem()), BIO_free);
  if (memory == nullptr || write(memory.get()) != 1) {
    ERR_clear_error();
    return "";
  }
  char* bytes = nullptr;
  const size_t length = BIO_get_mem_data(memory.get(), &bytes);
  return {bytes, length};
}

std::string FingerprintOf(const EVP_PKEY* key) {
  if (key == nullptr) return "";
  const std::string der = Written([&](BIO* out) { return i2d_PUBKEY_bio(out, key); });
  std::string hash(SHA256_DIGEST_LENGTH, '\0');
  if (der.empty() || SHA256(reinterpret_cast<const uint8_t*>(der.data()), der.size(),
                            reinterpret_cast<uint8_t*>(hash.data())) == nullptr) {
    return "";
  }
  return absl::BytesToHexString(hash);
}

bool FillAndSign(X509* certificate, EVP_PKEY* key) {
  X509_NAME* name = X509_get_subject_name(certificate);
  return X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
         X509_NAME_add_entry_by_NID(name, NID_commonName, MBSTRING_ASC,
                                    reinterpret_cast<const uint8_t*>(kSelfSignedName), -1, -1,
                                    0) == 1 &&
         X509_set_issuer_name(certificate, name) == 1 && X509_set_pubkey(certificate, key) == 1 &&
         X509_sign(certificate, key, EVP_sha256()) > 0;
}

}  // namespace

absl::StatusOr<std::string> NewServerKey() {
  const std::shared_ptr<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"),
                                      EVP_PKEY_free);
  const std::string der =
      Written([&](BIO* out) { return key == nullptr ? 0 : i2d_PrivateKey_bio(out, key.get()); });
  if (der.empty()) return absl::InternalError("OpenSSL cannot make a P-256 key");
  return absl::Base64Escape(der);
}

absl::StatusOr<SelfSigned> SelfSign(absl::string_view key) {
  const std::shared_ptr<EVP_PKEY> decoded = DecodeKey(key);
  const std::shared_ptr<X509> certificate(X509_new(), X509_free);
  SelfSigned made;
  if (decoded != nullptr && certificate != nullptr &&
      FillAndSign(certificate.get(), decoded.get())) {
    made.certificate =
        Written([&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); });
    made.key = Written([&](BIO* out) {
      return PEM_write_bio_PrivateKey(out, decoded.get(), nullptr, nullptr, 0, nullptr, nullptr);
    });
  }
  ERR_clear_error();
  if (!made.certificate.empty() && !made.key.empty()) return made;
  return absl::InternalError("OpenSSL cannot make a certificate for the server's key");
}

bool LooksSelfSigned(const X509* certificate) {
  std::array<char, 64> name{};
  return certificate != nullptr &&
         X509_NAME_get_text_by_NID(X509_get_subject_name(certificate), NID_commonName, name.data(),
                                   name.size()) > 0 &&
         name.data() == absl::string_view(kSelfSignedName);
}

std::string FingerprintOfKey(absl::string_view key) { return FingerprintOf(DecodeKey(key).get()); }

std::string FingerprintOfCertificate(const X509* certificate) {
  return certificate == nullptr ? "" : FingerprintOf(X509_get0_pubkey(certificate));
}

std::string FingerprintOfPem(absl::string_view certificate) {
  const std::shared_ptr<BIO> text(
      BIO_new_mem_buf(certificate.data(), static_cast<int>(certificate.size())), BIO_free);
  const std::shared_ptr<X509> read(
      text == nullptr ? nullptr : PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr),
      X509_free);
  ERR_clear_error();
  return FingerprintOfCertificate(read.get());
}

std::string FingerprintInToken(absl::string_view token) {
  const size_t mark = token.rfind(kFingerprintMark);
  if (mark == absl::string_view::npos) return "";
  const absl::string_view hex = token.substr(mark + 1);
  const bool whole =
      hex.size() == 2 * SHA256_DIGEST_LENGTH && std::ranges::all_of(hex, absl::ascii_isxdigit);
  return whole ? absl::AsciiStrToLower(hex) : "";
}

}  // namespace ckptd
