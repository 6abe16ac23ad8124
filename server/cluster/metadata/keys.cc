#include "server/cluster/metadata/keys.h"

#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr char kIntentKeys[] = "intent/";
constexpr char kHoldKeys[] = "hold/";
constexpr char kCheckpointKeys[] = "checkpoint/";
constexpr char kStripeKeys[] = "stripe/";

template <typename Message>
absl::Status ParseIfUnder(const std::string& prefix, const etcd::Entry& entry,
                          std::map<std::string, Message>& records) {
  if (!absl::StartsWith(entry.key(), prefix)) return absl::OkStatus();
  return ParseEntry(entry, records[entry.key().substr(prefix.size())]);
}

template <typename Message>
void AddChanges(const std::string& prefix, const std::map<std::string, Message>& before,
                const std::map<std::string, Message>& after,
                std::vector<etcd::Operation>& changes) {
  for (const auto& [id, record] : before) {
    if (!after.contains(id)) changes.push_back(RemovalOf(prefix + id));
  }
  for (const auto& [id, record] : after) {
    const auto old = before.find(id);
    if (old == before.end() || old->second.SerializeAsString() != record.SerializeAsString()) {
      changes.push_back(PutOf(prefix + id, record));
    }
  }
}

std::map<std::string, cluster::NodeRecord> NodeRecords(const Members& members) {
  std::map<std::string, cluster::NodeRecord> records;
  for (const auto& [id, member] : members.nodes) records[id] = member.record;
  return records;
}

}  // namespace

absl::Status ParseEntry(const etcd::Entry& entry, google::protobuf::Message& record) {
  if (record.ParseFromString(entry.value())) return absl::OkStatus();
  return Error(Code::kUnavailable, "etcd's key ", Quote(entry.key()), " has no record of ckptd's");
}

absl::StatusOr<Members> ParseMembers(const std::string& prefix, const etcd::Entries& entries) {
  Members members;
  std::map<std::string, cluster::NodeRecord> nodes;
  std::map<std::string, cluster::Presence> present;
  for (const etcd::Entry& entry : entries.entries()) {
    RETURN_IF_ERROR(ParseIfUnder(prefix + kNodeKeys, entry, nodes));
    RETURN_IF_ERROR(ParseIfUnder(prefix + kPresenceKeys, entry, present));
    if (entry.key() == prefix + kChargedKey) members.charged_revision = entry.modified();
    if (entry.key() == prefix + kStaleKey) members.stale = true;
    if (entry.key() != prefix + kClusterKey) continue;
    RETURN_IF_ERROR(ParseEntry(entry, members.cluster));
    members.revision = entry.modified();
  }
  for (auto& [id, record] : nodes) {
    members.nodes[id].record = std::move(record);
    if (present.contains(id)) members.nodes[id].presence = std::move(present[id]);
  }
  return members;
}

absl::StatusOr<RunState> ParseRun(const std::string& run_prefix, const etcd::Entries& entries) {
  RunState run;
  for (const etcd::Entry& entry : entries.entries()) {
    RETURN_IF_ERROR(ParseIfUnder(run_prefix + kIntentKeys, entry, run.intents));
    RETURN_IF_ERROR(ParseIfUnder(run_prefix + kHoldKeys, entry, run.holds));
    RETURN_IF_ERROR(ParseIfUnder(run_prefix + kCheckpointKeys, entry, run.checkpoints));
    RETURN_IF_ERROR(ParseIfUnder(run_prefix + kStripeKeys, entry, run.stripes));
  }
  return run;
}

etcd::Operation PutOf(const std::string& key, const google::protobuf::Message& record) {
  etcd::Operation operation;
  operation.mutable_put()->set_key(key);
  operation.mutable_put()->set_value(record.SerializeAsString());
  return operation;
}

etcd::Operation RemovalOf(const std::string& key) {
  etcd::Operation operation;
  operation.mutable_remove()->set_key(key);
  return operation;
}

std::vector<etcd::Operation> ChangesOf(const std::string& prefix, const Members& before,
                                       const Members& after) {
  std::vector<etcd::Operation> changes;
  AddChanges(prefix + kNodeKeys, NodeRecords(before), NodeRecords(after), changes);
  if (!changes.empty() || before.cluster.SerializeAsString() != after.cluster.SerializeAsString()) {
    changes.push_back(PutOf(prefix + kClusterKey, after.cluster));
  }
  return changes;
}

std::vector<etcd::Operation> ChangesOf(const std::string& run_prefix, const RunState& before,
                                       const RunState& after) {
  std::vector<etcd::Operation> changes;
  AddChanges(run_prefix + kIntentKeys, before.intents, after.intents, changes);
  AddChanges(run_prefix + kHoldKeys, before.holds, after.holds, changes);
  AddChanges(run_prefix + kCheckpointKeys, before.checkpoints, after.checkpoints, changes);
  AddChanges(run_prefix + kStripeKeys, before.stripes, after.stripes, changes);
  return changes;
}

}  // namespace ckptd::server
