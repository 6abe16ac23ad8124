// The servers of a store: one, or the nodes of a cluster, and which of them to ask next.
#ifndef CKPTD_CLIENT_CONTROL_SERVER_LIST_H_
#define CKPTD_CLIENT_CONTROL_SERVER_LIST_H_

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "client/control/server_stub.h"
#include "common/names.h"
#include "common/status.h"

namespace ckptd::client {

// Its stubs live as long as it does. Thread-safe.
class ServerList {
 public:
  ServerList(absl::Duration timeout, Credentials credentials)
      : timeout_(timeout), credentials_(std::move(credentials)) {}

  // Before all else. It takes the first that answers, and learns the other nodes from that.
  absl::Status Connect(const std::vector<HostPort>& named);
  // In its place. A folder that holds no store yet gets its server with the first save.
  absl::Status ConnectFolder(const Url& url, bool will_save);

  // The same one until it fails, and then the one whose last failure is longest ago.
  ServerStub& Pick();
  // By an address that a node has given.
  absl::StatusOr<ServerStub*> At(const std::string& address);
  // All that are known, and that will be, must be its nodes.
  void ExpectCluster(const std::string& id);
  bool clustered() const { return clustered_; }

 private:
  ServerStub& Add(const HostPort& server);

  const absl::Duration timeout_;
  const Credentials credentials_;
  std::unique_ptr<Folder> folder_;
  std::atomic<bool> clustered_ = false;
  absl::Mutex mutex_;
  std::string cluster_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<ServerStub>> stubs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_SERVER_LIST_H_
