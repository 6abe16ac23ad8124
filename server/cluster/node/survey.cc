#include "server/cluster/node/survey.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "server/catalog/catalog.h"
#include "server/cluster/node/adoption.h"

namespace ckptd::server {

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

absl::Status SurveyCluster(NodeContext& context, const Visible& visible, v1::SurveyReply& reply) {
  ASSIGN_OR_RETURN(const ClusterView view, context.metadata.ReadAll());
  const Members& members = *view.members;
  reply.set_cluster(members.cluster.id());
  reply.set_replicas(members.cluster.replicas());
  reply.set_awaited(members.Awaited());
  if (std::string alarm = context.etcd.Alarm(); !alarm.empty())
    reply.add_troubles(std::move(alarm));
  std::map<std::string, uint64_t> stored = StoredBytes(view);
  const auto answers = AskForStatus(context.peers, members);
  for (const auto& [id, member] : members.nodes) {
    v1::SurveyReply::Node& node = *reply.add_nodes();
    node.set_id(id);
    node.set_address(member.record.address());
    node.set_zone(member.record.zone());
    node.set_up(member.presence.has_value());
    node.set_draining(member.record.draining());
    node.set_stored_bytes(stored[id]);
    node.set_saves(SavesOn(view, id));
    node.set_drained(node.draining() && node.stored_bytes() == 0 && node.saves() == 0);
    if (!node.up()) continue;
    const absl::StatusOr<cluster::StatusReply>& status = answers.at(id);
    node.set_trouble(status.ok() ? status->trouble() : std::string(status.status().message()));
    node.set_free_bytes(status.ok() ? status->free_bytes() : 0);
    node.set_stray_stripes(status.ok() ? status->stray_stripes() : 0);
    if (status.ok() && std::map<std::string, uint64_t>(status->quotas().begin(),
                                                       status->quotas().end()) != context.quotas) {
      reply.add_troubles(absl::StrCat("the --quota flags of ", node.address(), " and ",
                                      members.AddressOf(context.id()),
                                      " differ; make them the same"));
    }
    if (status.ok() && status->archive() != context.archive_name()) {
      reply.add_troubles(absl::StrCat("the --archive flags of ", node.address(), " and ",
                                      members.AddressOf(context.id()),
                                      " differ; make them the same"));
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
      if (record.removed()) continue;
      if (record.only_archived()) copies = record.manifest_damaged() ? 0 : kMaxReplicas;
      if (!run->IsWithheld(record)) {
        Tally(record.summary(), copies, reply);
      } else if (reply.awaited() == 0) {
        reply.add_troubles(WhyWithheld(record));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status OverviewOfCluster(NodeContext& context, const Visible& visible,
                               v1::OverviewReply& reply) {
  ASSIGN_OR_RETURN(const ClusterView view, context.metadata.ReadAll());
  Quotas quotas(context.quotas);
  std::vector<Charge> charges;
  charges.reserve(view.runs.size());
  for (const auto& [key, run] : view.runs)
    charges.emplace_back(quotas.For(run->run)).Set(run->QuotaBytes());
  DescribeQuotas(quotas, reply);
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

}  // namespace ckptd::server
