#include "server/cluster/cluster_archive.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "common/log.h"
#include "server/catalog/steps.h"
#include "server/cluster/metadata/returns.h"
#include "server/cluster/node/metadata_collector.h"

namespace ckptd::server {

bool ClusterArchive::IsInChargeOfArchive() const {
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  // A handover takes a while, so a node that joins does not cause one.
  const std::string& last = members->cluster.archive().node();
  const bool stays = members->IsUp(last) && !members->Find(last)->presence->stopping();
  return (stays ? last : members->InChargeOf("archive")) == context_.id() &&
         context_.metadata.silent_for() < context_.options.node_timeout;
}

v1::ArchiveState ClusterArchive::archive_state() {
  return context_.metadata.CachedMembers()->cluster.archive();
}

absl::Status ClusterArchive::ChangeArchiveState(
    const std::function<void(v1::ArchiveState&)>& change) {
  RETURN_IF_ERROR(UnknownAsUnavailable(context_.metadata.Amend([&](Members& members) {
    change(*members.cluster.mutable_archive());
    return absl::OkStatus();
  })));
  return context_.metadata.ReadMembers().status();
}

absl::StatusOr<ArchiveRecords::Snapshot> ClusterArchive::TakeSnapshot() {
  ASSIGN_OR_RETURN(const ClusterView view, context_.metadata.ReadAll());
  RETURN_IF_ERROR(view.members->CheckReady());
  Snapshot snapshot{.stores = {store_id()}};
  for (const auto& [id, member] : view.members->nodes) snapshot.stores.insert(id);
  for (const auto& [key, run] : view.runs) {
    Steps steps = run->ToSteps();
    for (const auto& [id, record] : run->checkpoints) {
      const v1::Summary& summary = record.summary();
      const auto listed = steps.find(summary.step());
      if (listed != steps.end() && listed->second.summary.id() == summary.id()) {
        listed->second.on_disks = std::ranges::any_of(record.uses(), [&](const auto& use) {
          return run->CopyOn(use.stripe(), context_.id()) != nullptr;
        });
      } else if (record.removed() && record.may_be_archived() && record.uses().empty() &&
                 !run->IsInUse(id)) {
        snapshot.removed[summary.id()] = summary;
      } else if (record.removed() || !record.unproven()) {
        snapshot.others.insert(summary.id());
      }
    }
    if (!steps.empty()) snapshot.runs[key] = std::move(steps);
  }
  return snapshot;
}

absl::Status ClusterArchive::ChangeRecord(
    const v1::Summary& which, const std::function<void(cluster::CheckpointRecord&)>& change) {
  return UnknownAsUnavailable(
      context_.metadata.Update(which.run(), [&](RunState& run, const Members& /*members*/) {
        if (!run.checkpoints.contains(HexId(which))) return NoCheckpoint(which.id());
        change(run.RecordOf(which));
        return absl::OkStatus();
      }));
}

absl::Status ClusterArchive::SendPacks(const CheckpointReader& reader, const PacksToSend& packs,
                                       const PackSent& sent, const CancelCheck& cancel_check) {
  const v1::Root& root = reader.manifest().root();
  RETURN_IF_ERROR(ChangeRecord(root.summary(), [](auto& one) { one.set_may_be_archived(true); }));
  const RunView view = context_.metadata.Cached(root.summary().run());
  std::map<std::string, std::vector<uint32_t>> by_node;
  for (const uint32_t pack : packs.packs) {
    const std::string stripe = StripeOf(root.packs(static_cast<int>(pack)).id());
    std::vector<uint32_t>* shortest = nullptr;
    for (const Copy& copy : view.run->CopiesOf(stripe)) {
      if (copy.state() != kGood || !view.members->IsUp(copy.node())) continue;
      std::vector<uint32_t>& own = by_node[copy.node()];
      if (shortest == nullptr || own.size() < shortest->size()) shortest = &own;
    }
    if (shortest == nullptr)
      return Error(Code::kUnavailable, "no node that is up has the stripe ", stripe);
    shortest->push_back(pack);
  }
  std::vector<std::string> nodes;
  nodes.reserve(by_node.size());
  for (const auto& [node, own] : by_node) nodes.push_back(node);
  // In batches, each of which counts even if a later one fails.
  return ForEachNode(nodes, [&](const std::string& node) {
    for (std::span<const uint32_t> left = by_node.at(node); !left.empty();) {
      cluster::ArchiveRequest request;
      *request.mutable_summary() = root.summary();
      request.set_path(context_.archive_name());
      for (const uint32_t pack : left.first(std::min(left.size(), kPacksInABatch / 4))) {
        request.add_packs(pack);
        if (packs.if_wrong.contains(pack)) request.add_if_wrong(pack);
      }
      left = left.subspan(request.packs_size());
      cluster::Done done;
      RETURN_IF_ERROR(context_.peers.CallPatiently(node, request, done, cancel_check));
      std::ranges::for_each(request.packs(), sent);
    }
    return absl::OkStatus();
  });
}

absl::Status ClusterArchive::SendOwnPacks(const cluster::ArchiveRequest& request) {
  if (context_.archive == nullptr || context_.archive_name() != request.path())
    return Error(Code::kUnavailable, "it was not started with --archive ", request.path());
  const v1::Summary& summary = request.summary();
  RETURN_IF_ERROR(context_.metadata.Read(summary.run()).status());
  ASSIGN_OR_RETURN(const std::shared_ptr<CheckpointReader> reader,
                   manifests_.NewReader(summary, true));
  const CancelCheck cancel_check = [&] {
    const bool wanted = context_.metadata.Cached(summary.run()).run->IsInUse(HexId(summary));
    return wanted ? absl::OkStatus() : absl::CancelledError();
  };
  const PacksToSend packs{{request.packs().begin(), request.packs().end()},
                          {request.if_wrong().begin(), request.if_wrong().end()}};
  RETURN_IF_ERROR(context_.archive->SendPacks(
      reader->manifest(), packs, context_.packs, [](uint32_t /*pack*/) {}, cancel_check));
  return context_.archive->rclone().Sync();
}

absl::Status ClusterArchive::MarkArchived(const v1::Root& entry) {
  return ChangeRecord(entry.summary(), [](cluster::CheckpointRecord& record) {
    record.set_archived(true);
    record.set_may_be_archived(true);
  });
}

absl::Status ClusterArchive::MarkNotArchived(const v1::Summary& which) {
  return ChangeRecord(which, [](auto& record) { record.set_archived(record.only_archived()); });
}

absl::Status ClusterArchive::MarkIncomplete(const v1::Summary& which) {
  return ChangeRecord(which, [](auto& record) { record.set_manifest_damaged(true); });
}

absl::Status ClusterArchive::Adopt(const v1::Root& entry, bool pinned) {
  const v1::Summary& summary = entry.summary();
  return UnknownAsUnavailable(
      context_.metadata.Update(summary.run(), [&](RunState& run, const Members& /*members*/) {
        if (run.ToSteps().contains(summary.step())) return absl::OkStatus();
        cluster::CheckpointRecord& record = run.RecordOf(summary);
        if (record.removed()) return absl::OkStatus();
        *record.mutable_summary() = summary;
        record.set_keep_last(entry.keep_last());
        record.set_pinned(pinned || record.pinned());
        record.set_archived(true);
        record.set_may_be_archived(true);
        record.set_adopted(true);
        LeaveToArchive(record);
        return absl::OkStatus();
      }));
}

absl::Status ClusterArchive::ForgetRemoved(const v1::Summary& which) {
  const absl::Status status =
      ChangeRecord(which, [](auto& one) { one.set_may_be_archived(false); });
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

bool ClusterArchive::Evict(std::span<const v1::Summary> which) {
  bool any = false;
  for (const v1::Summary& summary : which) {
    bool changed = false;
    const auto evict = [&](RunState& run, const Members& members) {
      RETURN_IF_ERROR(members.CheckEnough());
      const auto found = run.checkpoints.find(HexId(summary));
      if (found == run.checkpoints.end() || !found->second.archived() || run.IsInUse(found->first))
        return absl::UnavailableError("it is in use");
      changed = !found->second.only_archived();
      LeaveToArchive(found->second);
      return absl::OkStatus();
    };
    // If another node has just taken it, that frees the same room.
    if (!context_.metadata.Update(summary.run(), evict).ok()) continue;
    if (changed)
      Log(Level::kInfo, Label(summary.run(), summary.step()), " is only in the archive now");
    CollectNow(context_.metadata, summary.run());
    any = true;
  }
  return any && context_.Pause(3 * kPollInterval);  // For the nodes to delete the files.
}

absl::StatusOr<std::shared_ptr<CheckpointReader>> ClusterArchive::NewReader(
    const v1::Summary& summary) {
  ASSIGN_OR_RETURN(Manifest manifest, archived_manifests_.Open(summary));
  return manifests_.NewReaderOf(std::move(manifest));
}

absl::StatusOr<uint64_t> ClusterArchive::BringBack(const Manifest& manifest) {
  if (context_.options.repair_bytes_per_second == 0)
    return absl::UnavailableError("repair brings checkpoints back, and --repair-rate turns it off");
  const v1::Summary& summary = manifest.root().summary();
  const cluster::CheckpointRecord whole = RecordFor(manifest.root(), manifest.file_bytes());
  absl::StatusOr<uint64_t> left;
  bool back = false;
  RETURN_IF_ERROR(UnknownAsUnavailable(
      context_.metadata.Update(summary.run(), [&](RunState& run, const Members& members) {
        const auto found = run.checkpoints.find(HexId(summary));
        if (found == run.checkpoints.end() || found->second.removed())
          return Error(Code::kAborted, "step ", summary.step(), " has been removed");
        back = found->second.only_archived();
        left = AdvanceReturn(run, members, found->second, whole);
        back = back && !found->second.only_archived();
        return absl::OkStatus();
      })));
  if (back) Log(Level::kInfo, Label(summary.run(), summary.step()), " is back from the archive");
  return left;
}

}  // namespace ckptd::server
