#include "server/cluster/node/admin.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "common/names.h"
#include "common/text.h"
#include "server/cluster/node/survey.h"

namespace ckptd::server {
namespace {

// Of several that had one address, `up` says which is meant.
absl::StatusOr<std::string> NodeNamed(const Members& members, const std::string& name, bool up) {
  const absl::StatusOr<HostPort> address = ParseHostPort(name);
  std::vector<std::string> found;
  for (const auto& [id, member] : members.nodes) {
    if ((address.ok() && member.record.address() == address->ToString()) ||
        (name.size() >= 4 && absl::StartsWithIgnoreCase(id, name))) {
      found.push_back(id);
    }
  }
  if (found.empty()) {
    return Error(Code::kInvalidArgument, "the cluster has no node ", Quote(name),
                 "; \"ckpt doctor\" lists them");
  }
  if (found.size() > 1)
    std::erase_if(found, [&](const std::string& id) { return members.IsUp(id) != up; });
  if (found.size() == 1) return found[0];
  return Error(Code::kInvalidArgument, Quote(name), " fits several nodes; give the id");
}

absl::Status CheckRoomForCopies(const Members& members) {
  const auto staying = std::ranges::count_if(members.nodes, [&](const auto& at) {
    return !at.second.record.draining() && !members.IsReplaced(at.first);
  });
  if (staying >= members.cluster.replicas()) return absl::OkStatus();
  return Error(Code::kFailedPrecondition, "that would leave ", staying, " of the nodes for ",
               members.cluster.replicas(), " copies; add a node first");
}

absl::Status Forget(NodeContext& context, const std::string& name, Members& members) {
  ASSIGN_OR_RETURN(const std::string node, NodeNamed(members, name, false));
  RETURN_IF_ERROR(members.CheckReady());
  if (members.IsUp(node)) {
    return Error(Code::kFailedPrecondition, "the node ", members.AddressOf(node),
                 " is up; drain it, and stop it, first");
  }
  ASSIGN_OR_RETURN(const ClusterView view, context.metadata.ReadAll());
  if (const uint64_t bytes = StoredBytes(view)[node]; bytes > 0) {
    return Error(Code::kFailedPrecondition, "checkpoints still count on ", FormatBytes(bytes),
                 " on the node ", members.AddressOf(node),
                 "; drain it and wait for the other nodes to copy them, or remove the checkpoints");
  }
  if (SavesOn(view, node) > 0) {
    return Error(Code::kUnavailable, "a save still counts on the node ", members.AddressOf(node));
  }
  members.nodes.erase(node);
  return absl::OkStatus();
}

}  // namespace

absl::Status AdministerCluster(NodeContext& context, const v1::AdministerRequest& request) {
  return UnknownAsUnavailable(context.metadata.Amend([&](Members& members) {
    if (request.has_forget()) return Forget(context, request.forget(), members);
    if (request.has_replicas()) {
      if (request.replicas() < 1 || request.replicas() > kMaxReplicas) {
        return Error(Code::kInvalidArgument, "the number of copies must be from 1 to ",
                     kMaxReplicas);
      }
      const bool more = request.replicas() > members.cluster.replicas();
      members.cluster.set_replicas(request.replicas());
      return more ? CheckRoomForCopies(members) : absl::OkStatus();
    }
    ASSIGN_OR_RETURN(
        const std::string node,
        NodeNamed(members, request.has_drain() ? request.drain() : request.undrain(), true));
    members.nodes[node].record.set_draining(request.has_drain());
    return request.has_drain() ? CheckRoomForCopies(members) : absl::OkStatus();
  }));
}

}  // namespace ckptd::server
