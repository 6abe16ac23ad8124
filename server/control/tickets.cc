#include "server/control/tickets.h"

#include <openssl/crypto.h>

#include <cstring>

#include "common/id.h"
#include "common/limits.h"
#include "common/net/ticket.h"
#include "common/status.h"

namespace ckptd::server {

absl::Status SessionGone() {
  return absl::UnavailableError("the session has ended: its lease lapsed, or the server restarted");
}

std::string Tickets::NewKey(std::weak_ptr<const Grant> grant) {
  const std::string key = Id::Random().Bytes() + Id::Random().Bytes();
  AddKey(key, std::move(grant));
  return key;
}

void Tickets::AddKey(const std::string& key, std::weak_ptr<const Grant> grant) {
  const absl::MutexLock lock(&mutex_);
  by_id_[key.substr(0, kTicketIdBytes)] = {.bytes = key, .grant = std::move(grant)};
}

absl::StatusOr<std::weak_ptr<const Grant>> Tickets::Admit(const v1::Hello& hello) {
  if (hello.protocol_version() != kProtocolVersion) {
    return Error(Code::kUnimplemented, "the server's links speak protocol ", kProtocolVersion);
  }
  const std::string& ticket = hello.ticket();
  std::shared_ptr<const Grant> grant;  // Let go of after the lock.
  const absl::MutexLock lock(&mutex_);
  const auto found = by_id_.find(ticket.substr(0, kTicketIdBytes));
  if (found != by_id_.end()) grant = found->second.grant.lock();
  if (grant == nullptr) return SessionGone();

  Key& key = found->second;
  uint64_t serial = 0;
  ticket.copy(reinterpret_cast<char*>(&serial), sizeof(serial), kTicketIdBytes);
  const std::string right = MakeTicket(key.bytes, serial);
  if (ticket.size() != right.size() ||
      CRYPTO_memcmp(ticket.data(), right.data(), right.size()) != 0) {
    return absl::PermissionDeniedError("the link's ticket is not one of its session's");
  }
  if (serial <= key.floor || !key.used.insert(serial).second) {
    return absl::UnavailableError("the link's ticket has been used");
  }
  if (key.used.size() > kMaxLinksPerSession) key.floor = key.used.extract(key.used.begin()).value();
  if (grant->waiting_links + grant->lanes >= kMaxLinksPerSession) {
    return Error(Code::kUnavailable, "a session may have ", kMaxLinksPerSession, " links at once");
  }
  ++grant->uses;
  return key.grant;
}

void Tickets::Prune() {
  const absl::MutexLock lock(&mutex_);
  std::erase_if(by_id_, [](const auto& at) { return at.second.grant.expired(); });
}

}  // namespace ckptd::server
