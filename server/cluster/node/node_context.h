// What all parts of one node share.
#ifndef CKPTD_SERVER_CLUSTER_NODE_NODE_CONTEXT_H_
#define CKPTD_SERVER_CLUSTER_NODE_NODE_CONTEXT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/id.h"
#include "server/archive/remote/archive.h"
#include "server/cluster/metadata/metadata_store.h"
#include "server/cluster/node/local_stripes.h"
#include "server/cluster/node/options.h"
#include "server/cluster/node/peers.h"

namespace ckptd::server {

// What this process still has a use for in etcd. A token that has died never comes back, so its
// record can be dropped with no race. Thread-safe.
class LiveReferences {
 public:
  using Token = std::shared_ptr<const std::string>;

  // The same one, for as long as somebody has it.
  Token For(const std::string& subject) {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(tokens_, [](const auto& at) { return at.second.expired(); });
    Token token = tokens_[subject].lock();
    if (token == nullptr)
      tokens_[subject] = token = std::make_shared<std::string>(Id::Random().Hex());
    return token;
  }
  // Empty if nobody has.
  std::string Current(const std::string& subject) {
    const absl::MutexLock lock(&mutex_);
    const Token token = tokens_.contains(subject) ? tokens_[subject].lock() : nullptr;
    return token == nullptr ? "" : *token;
  }

 private:
  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<const std::string>> tokens_ ABSL_GUARDED_BY(mutex_);
};

// What a node takes from the server around it.
struct ServerResources {
  Disk& disk;
  Directories& directories;
  PackStore& packs;
  Budget& memory;
  std::map<std::string, uint64_t> quotas;
  absl::Duration grace;  // For the readers of a node that is gone to find another.
  absl::Duration reference_age;
  uint64_t cache_bytes;
  Archive* archive;  // May be null.
};

struct NodeContext : ServerResources {
  NodeContext(ServerResources resources, ClusterOptions how,
              const std::shared_ptr<const Tls>& etcd_tls, std::shared_ptr<const Tls> peer_tls)
      : ServerResources(std::move(resources)),
        options(std::move(how)),
        etcd(options.etcd, etcd_tls, options.call_limit()),
        peers(self, metadata, options, std::move(peer_tls)) {
    self.set_node(directories.id());
    self.set_incarnation(Id::Random().Hex());
  }

  const std::string& id() const { return self.node(); }
  std::string archive_name() const { return archive == nullptr ? "" : archive->name(); }
  bool Owns(const cluster::Owner& owner) const { return owner.incarnation() == self.incarnation(); }
  // Returns false once the node is stopping.
  bool Pause(absl::Duration time) const { return !stop.WaitForNotificationWithTimeout(time); }

  const ClusterOptions options;
  cluster::Owner self;
  Etcd etcd;
  MetadataStore metadata{etcd, options.prefix};
  Peers peers;
  LocalStripes local_stripes{directories, packs};
  LiveReferences saves;    // By checkpoint.
  LiveReferences readers;  // Likewise. The token is the hold's id.
  absl::Notification stop;
};

// How often a node looks at etcd.
inline constexpr absl::Duration kPollInterval = absl::Milliseconds(250);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_NODE_CONTEXT_H_
