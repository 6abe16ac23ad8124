// A client of etcd's v3 API: transactions and leases.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_ETCD_H_
#define CKPTD_SERVER_CLUSTER_METADATA_ETCD_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ckptd/etcd.pb.h"
#include "common/names.h"
#include "common/net/rpc.h"
#include "common/status.h"

namespace ckptd::server {

// Thread-safe.
class Etcd {
 public:
  // What etcd allows in a transaction, unless it is told otherwise.
  static constexpr int kMaxOperations = 128;

  Etcd(const std::vector<HostPort>& endpoints, const std::shared_ptr<const Tls>& tls,
       absl::Duration limit);

  // Linearizable, or Unavailable. A range of any size comes whole, in pages of one revision.
  absl::StatusOr<etcd::Outcome> Read(etcd::Transaction transaction);
  // It is sent once. Without an answer it is Unknown, and may still take effect later.
  absl::StatusOr<etcd::Outcome> Write(const etcd::Transaction& transaction);

  absl::StatusOr<int64_t> Grant(absl::Duration lease);
  // Returns whether etcd still has it.
  absl::StatusOr<bool> Renew(int64_t lease);
  void Revoke(int64_t lease);
  // What it has raised, with the remedy. Empty if nothing, or if it does not say.
  std::string Alarm();

 private:
  absl::StatusOr<etcd::Outcome> ReadPage(const etcd::Transaction& transaction);
  absl::Status ReadRest(etcd::Span span, int64_t revision, etcd::Entries& entries);
  absl::Status CallCurrent(const char* method, const google::protobuf::Message& request,
                           google::protobuf::Message& reply);
  absl::Status CallAny(const char* method, const google::protobuf::Message& request,
                       google::protobuf::Message& reply);

  const absl::Duration limit_;
  std::deque<RpcChannel> endpoints_;
  std::atomic<size_t> current_ = 0;
  absl::Mutex mutex_;
  absl::Status down_ ABSL_GUARDED_BY(mutex_);  // Since no endpoint answered.
  bool probing_ ABSL_GUARDED_BY(mutex_) = false;
};

bool IsEtcdFull(const absl::Status& status);

// The keys that start so.
etcd::Span KeysUnder(const std::string& prefix);
void RequireUnchanged(const std::string& key, int64_t revision, etcd::Transaction& transaction);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_ETCD_H_
