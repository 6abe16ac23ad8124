// Which versions of stored shards a follower's tensors hold parts of.
//
// The digest of a whole shard tells its version. That of a part does not, so the handle remembers
// the digests that its own updates have left.
#ifndef CKPTD_CLIENT_CONTROL_HELD_VERSIONS_H_
#define CKPTD_CLIENT_CONTROL_HELD_VERSIONS_H_

#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/digest.h"

namespace ckptd::client {

// Thread-safe.
class HeldVersions {
 public:
  void Remember(const std::string& part, Digest digest, std::string version) {
    const absl::MutexLock lock(&mutex_);
    by_part_[part] = {digest, std::move(version)};
  }

  // Empty if that is not the part's digest any more.
  std::string VersionOf(const std::string& part, Digest digest) {
    const absl::MutexLock lock(&mutex_);
    const auto found = by_part_.find(part);
    return found != by_part_.end() && found->second.first == digest ? found->second.second : "";
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::pair<Digest, std::string>> by_part_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_HELD_VERSIONS_H_
