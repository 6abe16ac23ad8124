// A text for each connection, found by the address that gRPC gives a call.
#ifndef CKPTD_SERVER_RPC_PEER_LABELS_H_
#define CKPTD_SERVER_RPC_PEER_LABELS_H_

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/names.h"

namespace ckptd::server {

// gRPC does not say when a connection ends, so a label is kept until its descriptor's number is
// used again. Thread-safe.
class PeerLabels {
 public:
  void Add(int fd, const HostPort& peer, std::string label);
  // `peer` is such as "ipv4:127.0.0.1:4711". Without a label, it gives the host.
  std::string Find(absl::string_view peer) const;

 private:
  struct Label {
    int fd = -1;
    std::string text;
  };

  mutable absl::Mutex mutex_;
  std::map<std::string, Label> by_peer_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::string> peer_of_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_RPC_PEER_LABELS_H_
