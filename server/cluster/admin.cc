#include "server/cluster/admin.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// By node. Without the copies that only wait to be deleted.
std::map<std::string, uint64_t> StoredBytes(const ClusterView& view) {
  std::map<std::string, uint64_t> stored;
  for (const auto& [key, run] : view.runs) {
    for (const auto& [stripe, bytes] : run->StripeBytes()) {
      for (const Copy& copy : run->CopiesOf(stripe)) {
        if (copy.state() != kLeaving) stored[copy.node()] += bytes;
      }
    }
  }
  return stored;
}

uint32_t SavesOn(const ClusterView& view, const std::string& node) {
  uint32_t saves = 0;
  for (const auto& [key, run] : view.runs) {
    const auto here = [&](const std::string& stripe) {
      return run->CopyOn(stripe, node) != nullptr;
    };
    for (const auto& [id, intent] : run->intents) {
      saves += std::ranges::any_of(intent.stripes(), here) ? 1 : 0;
    }
  }
  return saves;
}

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

absl::Status Forget(Site& site, const std::string& name, Members& members) {
  ASSIGN_OR_RETURN(const std::string node, NodeNamed(members, name, false));
  RETURN_IF_ERROR(members.CheckReady());
  if (members.IsUp(node)) {
    return Error(Code::kFailedPrecondition, "the node ", members.AddressOf(node),
                 " is up; drain it, and stop it, first");
  }
  ASSIGN_OR_RETURN(const ClusterView view, site.ledger.ReadAll());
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

absl::Status SurveyCluster(Site& site, const Visible& visible, v1::SurveyReply& reply) {
  ASSIGN_OR_RETURN(const ClusterView view, site.ledger.ReadAll());
  const Members& members = *view.members;
  reply.set_cluster(members.cluster.id());
  reply.set_replicas(members.cluster.replicas());
  reply.set_awaited(members.cluster.awaited());
  if (std::string alarm = site.etcd.Alarm(); !alarm.empty()) reply.add_troubles(std::move(alarm));
  std::map<std::string, uint64_t> stored = StoredBytes(view);
  const auto answers = AskForStatus(site.peers, members);
  for (const auto& [id, member] : members.nodes) {
    v1::SurveyReply::Node& node = *reply.add_nodes();
    node.set_id(id);
    node.set_address(member.record.address());
    node.set_up(member.presence.has_value());
    node.set_draining(member.record.draining());
    node.set_stored_bytes(stored[id]);
    node.set_saves(SavesOn(view, id));
    if (!node.up()) continue;
    const absl::StatusOr<cluster::StatusReply>& status = answers.at(id);
    node.set_trouble(status.ok() ? status->trouble() : std::string(status.status().message()));
    node.set_free_bytes(status.ok() ? status->free_bytes() : 0);
    node.set_stray_stripes(status.ok() ? status->stray_stripes() : 0);
    if (status.ok() && std::map<std::string, uint64_t>(status->quotas().begin(),
                                                       status->quotas().end()) != site.quotas) {
      reply.add_troubles(absl::StrCat("the --quota flags of ", node.address(), " and ",
                                      members.AddressOf(site.id()), " differ; make them the same"));
    }
  }
  std::ranges::stable_sort(*reply.mutable_nodes(), {}, &v1::SurveyReply::Node::address);
  for (const auto& [key, run] : view.runs) {
    if (!visible(run->run)) continue;
    for (const auto& [id, record] : run->checkpoints) {
      uint32_t copies = kMaxReplicas;
      for (const auto& use : record.uses()) {
        copies = std::min(copies, run->GoodCopies(use.stripe(), &members));
      }
      if (!record.removed()) Tally(record.summary(), copies, reply);
    }
  }
  return absl::OkStatus();
}

absl::Status OverviewOfCluster(Site& site, const Visible& visible, v1::OverviewReply& reply) {
  ASSIGN_OR_RETURN(const ClusterView view, site.ledger.ReadAll());
  for (const auto& [key, run] : view.runs) {
    if (!visible(run->run)) continue;
    v1::OverviewReply::Run& told = (*reply.mutable_runs())[run->run];
    for (const auto& [stripe, bytes] : run->StripeBytes())
      told.set_disk_bytes(told.disk_bytes() + bytes);
    if (const Steps steps = run->ToSteps(); !steps.empty()) {
      told.set_latest_unix_ms(steps.rbegin()->second.summary.created_unix_ms());
    }
    for (const auto& [id, intent] : run->intents) {
      v1::OverviewReply::Save& save = *told.add_saves();
      save.set_step(intent.step());
      save.set_id(absl::HexStringToBytes(id));
      save.set_started_unix_ms(intent.started_unix_ms());
      save.set_world_size(intent.world_size());
    }
  }
  return absl::OkStatus();
}

absl::Status AdministerCluster(Site& site, const v1::AdministerRequest& request) {
  return UnknownAsUnavailable(site.ledger.Amend([&](Members& members) {
    if (request.has_forget()) return Forget(site, request.forget(), members);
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
