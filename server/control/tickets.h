// The keys that sessions make their links' tickets from, and the tickets that have been used.
#ifndef CKPTD_SERVER_CONTROL_TICKETS_H_
#define CKPTD_SERVER_CONTROL_TICKETS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/link.pb.h"
#include "server/data/grant.h"

namespace ckptd::server {

// What a client is told about a session that the server does not have.
absl::Status SessionGone();

// Thread-safe.
class Tickets {
 public:
  // The key works while the grant lives.
  std::string NewKey(std::weak_ptr<const Grant> grant);
  // For a key of the same length that was agreed on in another way.
  void AddKey(const std::string& key, std::weak_ptr<const Grant> grant);
  absl::StatusOr<std::weak_ptr<const Grant>> Admit(const v1::Hello& hello);
  // Forgets the keys that no longer work.
  void Prune();

 private:
  struct Key {
    std::string bytes;
    std::weak_ptr<const Grant> grant;
    uint64_t floor = 0;  // All serial numbers up to this one count as used.
    std::set<uint64_t> used;
  };

  absl::Mutex mutex_;
  std::map<std::string, Key> by_id_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_TICKETS_H_
