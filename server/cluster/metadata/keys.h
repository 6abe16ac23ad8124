// Which record is under which key of etcd. All keys start with the cluster's prefix.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_KEYS_H_
#define CKPTD_SERVER_CLUSTER_METADATA_KEYS_H_

#include <string>
#include <vector>

#include "ckptd/etcd.pb.h"
#include "common/status.h"
#include "server/cluster/metadata/state.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {

inline constexpr char kMembersKeys[] = "members/";
inline constexpr char kClusterKey[] = "members/cluster";
inline constexpr char kChargedKey[] = "members/charged";
inline constexpr char kChangesKey[] = "members/changes";
inline constexpr char kStaleKey[] = "members/stale";
inline constexpr char kNodeKeys[] = "members/node/";
inline constexpr char kPresenceKeys[] = "members/up/";
inline constexpr char kHeadKeys[] = "heads/";

inline std::string RunPrefix(const std::string& prefix, const std::string& run_key) {
  return prefix + "runs/" + run_key + "/";
}

absl::Status ParseEntry(const etcd::Entry& entry, google::protobuf::Message& record);
absl::StatusOr<Members> ParseMembers(const std::string& prefix, const etcd::Entries& entries);
absl::StatusOr<RunState> ParseRun(const std::string& run_prefix, const etcd::Entries& entries);

etcd::Operation PutOf(const std::string& key, const google::protobuf::Message& record);
etcd::Operation RemovalOf(const std::string& key);
// If there are any, they rewrite the cluster's record.
std::vector<etcd::Operation> ChangesOf(const std::string& prefix, const Members& before,
                                       const Members& after);
std::vector<etcd::Operation> ChangesOf(const std::string& run_prefix, const RunState& before,
                                       const RunState& after);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_KEYS_H_
