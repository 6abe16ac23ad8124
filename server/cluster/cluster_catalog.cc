#include "server/cluster/cluster_catalog.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "common/backoff.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/net/server_key.h"
#include "server/catalog/local/recovery.h"
#include "server/cluster/node/admin.h"
#include "server/cluster/node/adoption.h"
#include "server/cluster/node/survey.h"
#include "server/cluster/repair/repairer.h"
#include "server/cluster/save/cluster_transaction.h"

namespace ckptd::server {

absl::StatusOr<std::unique_ptr<ClusterCatalog>> ClusterCatalog::Open(ServerResources resources,
                                                                     ClusterOptions options,
                                                                     const TlsFiles& tls) {
  TlsFiles peers = tls;
  if (!options.peer_authority.empty()) peers.authority = options.peer_authority;
  if (peers.authority.empty() != peers.key.empty()) {
    return absl::InvalidArgumentError(
        "nodes that speak TLS need --tls-cert, and --tls-peer-ca to check each other's");
  }
  Tls::KeySource fingerprint;
  if (options.server_key)
    fingerprint = [key = options.server_key] { return FingerprintOfKey(key()); };
  ASSIGN_OR_RETURN(std::shared_ptr<const Tls> peer_tls,
                   Tls::Load(Tls::End::kClient, peers, fingerprint));
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tls> etcd_tls,
                   Tls::Load(Tls::End::kClient, options.etcd_tls));
  if (!resources.directories.stamped()) RETURN_IF_ERROR(TidySingleStore(resources));
  std::unique_ptr<ClusterCatalog> catalog(
      new ClusterCatalog(std::move(resources), std::move(options), etcd_tls, std::move(peer_tls)));
  RETURN_IF_ERROR(catalog->context_.local_stripes.Load());
  return catalog;
}

std::vector<Method> ClusterCatalog::PeerMethods(Tickets& tickets, uint16_t data_port) {
  using Pool = Method::Pool;
  const Peers& peers = context_.peers;
  return {
      peers.Serve<cluster::StatusRequest, cluster::StatusReply>(
          Pool::kPeers,
          [this](const auto& /*request*/, cluster::StatusReply& reply) {
            ASSIGN_OR_RETURN(const uint64_t free, context_.packs.volumes().TotalFreeBytes());
            reply.set_free_bytes(free);
            reply.set_archive(context_.archive_name());
            reply.set_stray_stripes(auditor_.strays());
            reply.mutable_quotas()->insert(context_.quotas.begin(), context_.quotas.end());
            reply.set_trouble(membership_.stopping() ? "it is shutting down"
                                                     : context_.local_stripes.disk_failure());
            return absl::OkStatus();
          }),
      peers.Serve<cluster::EnlistRequest, cluster::Done>(
          Pool::kPeers,
          [this](const auto& request, auto& /*reply*/) { return writers_.Enlist(request); }),
      peers.Serve<cluster::ReadRequest, cluster::ReadReply>(
          Pool::kPeers, std::bind_front(&PeerFiles::Read, &peer_files_)),
      peers.Serve<cluster::LinkRequest, cluster::LinkReply>(
          Pool::kPeers,
          [this, &tickets, data_port](const cluster::LinkRequest& request,
                                      cluster::LinkReply& reply) {
            peer_files_.Admit(request.caller(), tickets);
            reply.set_port(data_port);
            return absl::OkStatus();
          }),
      peers.Serve<cluster::ArchiveRequest, cluster::Done>(
          Pool::kArchive,
          [this](const auto& request, auto& /*reply*/) { return archive_.SendOwnPacks(request); }),
      peers.Serve<cluster::SealRequest, cluster::SealReply>(
          Pool::kSlowPeers,
          [this](const cluster::SealRequest& request, cluster::SealReply& reply) {
            ASSIGN_OR_RETURN(const std::shared_ptr<ReplicaWriter> writer,
                             writers_.Find(request.checkpoint()));
            return writer->Seal(reply);
          }),
      peers.Serve<cluster::KeepRequest, cluster::Done>(
          Pool::kSlowPeers,
          [this](const cluster::KeepRequest& request, auto& /*reply*/) {
            const v1::Summary& summary = request.summary();
            ASSIGN_OR_RETURN(const std::shared_ptr<ReplicaWriter> writer,
                             writers_.Find(summary.id()));
            const LocalStripes::StripeLock stripe_lock = writer->LockOf(StripeOf(summary.id()));
            if (stripe_lock == nullptr) return absl::UnavailableError("the save has ended");
            // The coordinator may have started since this node last looked.
            context_.metadata.ReadMembers().IgnoreError();
            return manifests_.Fetch(summary, request.from(), false,
                                    [](uint64_t /*bytes*/) { return absl::OkStatus(); });
          }),
  };
}

absl::Status ClusterCatalog::Report() {
  ASSIGN_OR_RETURN(const ClusterView view, context_.metadata.ReadAll());
  if (view.members->Find(context_.id())->record.reported()) return absl::OkStatus();
  RETURN_IF_ERROR(ReportCheckpoints(context_));
  auditor_.Pass();
  return context_.metadata.Amend([&](Members& members) {
    cluster::NodeRecord& own = members.nodes[context_.id()].record;
    if (!own.reported() && members.cluster.awaited() > 0) {
      members.cluster.set_awaited(members.cluster.awaited() - 1);
      own.set_auditing(context_.directories.stamped());
    }
    own.set_reported(true);
    return absl::OkStatus();
  });
}

void ClusterCatalog::FinishRebuild() {
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  if (!members->Find(context_.id())->record.auditing() || members->cluster.awaited() > 0) return;
  if (!context_.metadata.ReadAll().ok()) return;
  // A manifest that no node can read must not keep the whole cluster waiting.
  audit_deadline_ = std::min(audit_deadline_, SteadyNow() + context_.options.node_timeout);
  if (!auditor_.Pass() && SteadyNow() < audit_deadline_) return;
  const auto finish = [&](Members& now) {
    now.nodes[context_.id()].record.set_auditing(false);
    return absl::OkStatus();
  };
  context_.metadata.Amend(finish).IgnoreError();
}

absl::Status ClusterCatalog::Join(const HostPort& address) {
  const auto until_etcd_answers = [&](const std::function<absl::Status()>& step) {
    const absl::Time deadline = SteadyNow() + context_.options.node_timeout;
    return Retry(
        {kCheckInterval, kCheckInterval}, [&] { return UnknownAsUnavailable(step()); },
        [&](const absl::Status& failure) {
          return absl::IsUnavailable(failure) && SteadyNow() <= deadline;
        });
  };
  RETURN_IF_ERROR(until_etcd_answers([&] { return membership_.Join(address.ToString()); }));
  RETURN_IF_ERROR(until_etcd_answers([&] { return Report(); }));
  Log(Level::kInfo, "this is the node ", context_.id(), " of the cluster ", cluster(), ", at ",
      address.ToString());
  threads_.emplace_back([this] {
    for (bool last = false; !last;) {
      last = !context_.Pause(kPollInterval);
      // A commit of a moment ago may be known only to the node that made it.
      if (last) context_.metadata.ReadMembers().IgnoreError();
      membership_.Stamp();
      auditor_.Pass();
      if (!last) FinishRebuild();
    }
  });
  if (context_.options.repair_bytes_per_second == 0) return absl::OkStatus();
  for (const Repairer::Task task : {Repairer::Task::kRepairs, Repairer::Task::kReturns}) {
    threads_.emplace_back([this, task] {
      for (Repairer repairer(context_, manifests_, task); context_.Pause(kPollInterval);)
        repairer.Pass();
    });
  }
  return absl::OkStatus();
}

void ClusterCatalog::Tidy() {
  context_.packs.Collect();
  archive_.Tidy();
  if (SteadyNow() - polled_at_ < kPollInterval - kCheckInterval) return;
  const absl::StatusOr<ClusterView> view = context_.metadata.ReadAll();
  polled_at_ = SteadyNow();
  if (!view.ok()) return;
  writers_.Retire(*view);
  collector_.Pass(*view);
}

absl::StatusOr<SaveTarget> ClusterCatalog::Prepare(const v1::BeginSaveRequest& request) {
  ASSIGN_OR_RETURN(const RunView view, context_.metadata.Read(request.run()));
  const Members& members = *view.members;
  RETURN_IF_ERROR(members.CheckReady());
  // The ranks of a save must meet on one node.
  std::string coordinator = members.InChargeOf(request.attempt());
  for (const auto& [id, intent] : view.run->intents) {
    if (intent.attempt() == request.attempt() && members.IsPresent(intent.owner())) {
      coordinator = intent.owner().node();
    }
  }
  if (request.world_size() > 1 && !coordinator.empty() && coordinator != context_.id()) {
    return SaveTarget{.elsewhere = members.AddressOf(coordinator)};
  }
  return TargetIn(view.run->ToSteps(), request);
}

std::shared_ptr<SaveTransaction> ClusterCatalog::Begin(const v1::BeginSaveRequest& request,
                                                       const SaveTarget& target, const Id& id,
                                                       Charge memory) {
  return std::make_shared<ClusterTransaction>(context_, manifests_, request, target, id,
                                              std::move(memory));
}

absl::Status ClusterCatalog::Recall(const std::string& run, const std::string& id) {
  return RecallIntent(context_.metadata, run, id);
}

absl::StatusOr<Catalog::Found> ClusterCatalog::Find(const v1::FindRequest& request) {
  Found found;
  LiveReferences::Token hold;
  const absl::Status held =
      context_.metadata.Update(request.run(), [&](RunState& run, const Members& members) {
        RETURN_IF_ERROR(members.CheckReady());
        const Steps steps = run.ToSteps();
        // That is no new run, since a node that is missing may have the packs.
        for (const auto& [id, record] : run.checkpoints) {
          if (!steps.empty() || record.removed() || record.set_aside()) continue;
          return absl::DataLossError(WhyWithheld(record));
        }
        ASSIGN_OR_RETURN(const int64_t step, FindIn(steps, request));
        found.checkpoint = Describe(steps.at(step), request.run());
        const std::string id = HexId(found.checkpoint.summary());
        hold = context_.readers.For(id);
        *run.holds[*hold].mutable_owner() = context_.self;
        run.holds[*hold].set_checkpoint(id);
        return absl::OkStatus();
      });
  // What cannot be held cannot be removed either.
  if (!IsEtcdFull(held)) RETURN_IF_ERROR(UnknownAsUnavailable(held));
  const v1::Summary& summary = found.checkpoint.summary();
  absl::StatusOr<std::shared_ptr<CheckpointReader>> opened =
      found.checkpoint.only_archived() ? archive_.NewReader(summary)
                                       : manifests_.NewReader(summary, false);
  if (absl::IsDataLoss(opened.status())) {
    ASSIGN_OR_RETURN(const std::string advice, SetDamaged(summary, true, false));
    return Error(Code::kDataLoss, opened.status().message(), "; ", advice);
  }
  ASSIGN_OR_RETURN(found.reader, std::move(opened));
  found.assess = [this, reader = found.reader](bool whole) { return Assess(*reader, whole); };
  found.locate = [this, hold, reader = found.reader](v1::Placement& placement) {
    return Locate(reader->manifest().root(), placement);
  };
  if (found.checkpoint.only_archived()) {
    found.bring_back = [this, reader = found.reader](std::span<const uint32_t> /*packs*/) {
      return archive_.BringBack(reader->manifest());
    };
  }
  return found;
}

absl::StatusOr<std::string> ClusterCatalog::SetDamaged(const v1::Summary& summary, bool manifest,
                                                       bool packs) {
  std::string advice;
  RETURN_IF_ERROR(UnknownAsUnavailable(
      context_.metadata.Update(summary.run(), [&](RunState& run, const Members& /*members*/) {
        if (run.checkpoints.contains(HexId(summary))) {
          run.RecordOf(summary).set_manifest_damaged(manifest);
          run.RecordOf(summary).set_damaged(packs);
        }
        advice = SoundStepAdvice(run.ToSteps(), summary.step());
        return absl::OkStatus();
      })));
  if (manifest || packs) {
    Log(Level::kError, Label(summary.run(), summary.step()), " is marked as damaged; ", advice);
  }
  return advice;
}

absl::StatusOr<std::string> ClusterCatalog::Assess(const CheckpointReader& reader, bool whole) {
  const v1::Summary& summary = reader.manifest().root().summary();
  if (whole || reader.found_damage()) return SetDamaged(summary, reader.found_damage(), false);
  // The nodes that were read have yet to record that their copies are wrong.
  const absl::Time deadline = SteadyNow() + context_.options.call_limit();
  do {
    ASSIGN_OR_RETURN(const RunView view, context_.metadata.Read(summary.run()));
    const auto record = view.run->checkpoints.find(HexId(summary));
    if (record == view.run->checkpoints.end()) break;
    if (view.run->LacksAStripe(record->second)) return SetDamaged(summary, false, true);
  } while (SteadyNow() < deadline && context_.Pause(kCheckInterval));
  return "";
}

absl::Status ClusterCatalog::Locate(const v1::Root& root, v1::Placement& placement) {
  const v1::Summary& summary = root.summary();
  // A restore needs no etcd once it has found its checkpoint.
  const absl::StatusOr<RunView> fresh = context_.metadata.Read(summary.run());
  const RunView view = fresh.value_or(context_.metadata.Cached(summary.run()));
  const auto record = view.run->checkpoints.find(HexId(summary));
  if (record == view.run->checkpoints.end() ||
      (record->second.removed() && record->second.uses().empty())) {
    return Error(Code::kAborted, "step ", summary.step(),
                 " was removed while this process had no hold on it");
  }
  if (record->second.only_archived())
    return absl::UnavailableError("the checkpoint has not been brought back from the archive");
  placement.set_cluster(cluster());
  placement.mutable_attach()->set_run(summary.run());
  placement.mutable_attach()->set_checkpoint(summary.id());
  std::map<std::string, uint32_t> indexes;
  for (const v1::PackRef& pack : root.packs()) {
    const auto [at, added] = indexes.try_emplace(StripeOf(pack.id()), indexes.size());
    placement.add_pack_stripes(at->second);
    if (!added) continue;
    v1::Placement::Stripe& stripe = *placement.add_stripes();
    for (const Copy& copy : view.run->CopiesOf(at->first)) {
      if (copy.state() == kLeaving) continue;
      const std::string address = view.members->AddressOf(copy.node());
      if (view.members->IsUp(copy.node())) {
        stripe.add_nodes(address);
        if (copy.state() == kGood) stripe.set_whole(stripe.nodes_size());
      } else if (stripe.absent().empty()) {
        stripe.set_absent("the node " + address + " is down");
      }
    }
    if (!fresh.ok()) stripe.set_absent(std::string(fresh.status().message()));
    if (stripe.nodes().empty() && stripe.absent().empty())
      stripe.set_absent("no node has reported one");
  }
  return absl::OkStatus();
}

absl::StatusOr<ClusterNode::Attached> ClusterCatalog::Attach(const v1::AttachRequest& request) {
  if (request.has_rank()) {
    ASSIGN_OR_RETURN(std::shared_ptr<ReplicaWriter> writer, writers_.Find(request.checkpoint()));
    if (writer->request().run() != request.run()) {
      return absl::PermissionDeniedError("the save is another run's");
    }
    return Attached{.put_target = std::move(writer)};
  }
  const std::string id = absl::BytesToHexString(request.checkpoint());
  RunView view = context_.metadata.Cached(request.run());
  if (!view.run->checkpoints.contains(id)) {
    ASSIGN_OR_RETURN(view, context_.metadata.Read(request.run()));
  }
  if (!view.run->checkpoints.contains(id)) {
    return absl::UnavailableError("the checkpoint has been removed");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<CheckpointReader> reader,
                   manifests_.NewReader(view.run->checkpoints.at(id).summary(), true));
  return Attached{.reader = std::move(reader)};
}

absl::Status ClusterCatalog::List(const v1::ListRequest& request, const Visible& visible,
                                  v1::ListReply& reply) {
  ClusterView view;
  if (request.under()) {
    ASSIGN_OR_RETURN(view, context_.metadata.ReadAll());
  } else {
    ASSIGN_OR_RETURN(const RunView one, context_.metadata.Read(request.run()));
    view = {.members = one.members, .runs = {{RunKey(request.run()), one.run}}};
  }
  RETURN_IF_ERROR(view.members->CheckReady());
  Runs runs;
  for (const auto& [key, run] : view.runs) {
    if (Covers(request.run(), run->run)) runs[key] = run->ToSteps();
  }
  ListPage(runs, request, visible, reply);
  return absl::OkStatus();
}

absl::Status ClusterCatalog::WithSteps(const std::string& run,
                                       const std::function<void(const Steps&)>& look) {
  ASSIGN_OR_RETURN(const RunView view, context_.metadata.Read(run));
  RETURN_IF_ERROR(view.members->CheckReady());
  look(view.run->ToSteps());
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> ClusterCatalog::Remove(const v1::RemoveRequest& request,
                                                const std::string& who) {
  const std::string id = absl::BytesToHexString(request.id());
  std::string run = request.run();
  if (run.empty()) {
    ASSIGN_OR_RETURN(const ClusterView view, context_.metadata.ReadAll());
    RETURN_IF_ERROR(view.members->CheckReady());
    for (const auto& [key, state] : view.runs) {
      if (state->checkpoints.contains(id)) run = state->run;
    }
    if (run.empty()) return NoCheckpoint(request.id());
  }
  uint64_t removed = 0;
  const auto remove = [&](RunState& state,
                          const Members& members) -> absl::StatusOr<std::vector<Removal>> {
    RETURN_IF_ERROR(members.CheckEnough());
    std::vector<Removal> chosen;
    if (const auto at = state.checkpoints.find(id);
        at != state.checkpoints.end() && !at->second.removed() && state.IsWithheld(at->second)) {
      chosen.push_back({at->second.summary(), who, "on request"});
    } else {
      ASSIGN_OR_RETURN(chosen, Requested(state.ToSteps(), request, who));
    }
    if (request.has_after()) {
      cluster::CheckpointRecord& kept = state.RecordOf(state.ToSteps().at(request.after()).summary);
      for (const Removal& removal : chosen) kept.add_rewound(removal.summary.id());
    } else {
      for (const Removal& removal : chosen) state.RecordOf(removal.summary).set_removed(true);
    }
    removed = std::max(removed, chosen.size());
    return chosen;
  };
  RETURN_IF_ERROR(UnknownAsUnavailable(UpdateAndLog(context_.metadata, run, remove)));
  // For many that takes longer than the removal, and the node in charge of the run does it anyway.
  constexpr uint64_t kMostCollectedAtOnce = 1000;
  if (removed <= kMostCollectedAtOnce) CollectNow(context_.metadata, run);
  return removed;
}

absl::Status ClusterCatalog::Pin(const std::string& run, int64_t step, bool pinned) {
  return UnknownAsUnavailable(
      context_.metadata.Update(run, [&](RunState& state, const Members& members) {
        RETURN_IF_ERROR(members.CheckReady());
        const Steps steps = state.ToSteps();
        RETURN_IF_ERROR(FindIn(steps, RequestFor(run, step)).status());
        state.RecordOf(steps.at(step).summary).set_pinned(pinned);
        return absl::OkStatus();
      }));
}

absl::StatusOr<std::shared_ptr<CheckpointReader>> ClusterCatalog::Peek(const v1::Summary& which) {
  if (!Has(which)) return absl::NotFoundError("it was removed");
  return manifests_.NewReader(which, true);
}

void ClusterCatalog::NoteScrubbed(const v1::Summary& which, bool /*whole*/) {
  MendManifestIn(context_.directories.manifests(), ManifestName(which));
}

bool ClusterCatalog::Has(const v1::Summary& which) {
  const RunView view = context_.metadata.Cached(which.run());
  const auto found = view.run->checkpoints.find(HexId(which));
  return found != view.run->checkpoints.end() && !found->second.removed() &&
         !found->second.only_archived();
}

absl::Status ClusterCatalog::Survey(const Visible& visible, v1::SurveyReply& reply) {
  return SurveyCluster(context_, visible, reply);
}

absl::Status ClusterCatalog::Overview(const Visible& visible, v1::OverviewReply& reply) {
  return OverviewOfCluster(context_, visible, reply);
}

absl::Status ClusterCatalog::Introduce(v1::PingReply& reply) {
  reply.set_cluster(cluster());
  if (reply.cluster().empty())
    return absl::UnavailableError("the node has not joined its cluster yet");
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  for (const auto& [id, member] : members->nodes) {
    if (member.presence) reply.add_nodes(member.record.address());
  }
  return absl::OkStatus();
}

absl::Status ClusterCatalog::Administer(const v1::AdministerRequest& request) {
  return AdministerCluster(context_, request);
}

bool ClusterCatalog::Drain() {
  membership_.SayStopping();
  return writers_.Drain();
}

}  // namespace ckptd::server
