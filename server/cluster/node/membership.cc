#include "server/cluster/node/membership.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/id.h"
#include "common/log.h"
#include "common/text.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {

Membership::~Membership() {
  if (thread_.joinable()) thread_.join();
  if (lease_ != 0) context_.etcd.Revoke(lease_);
}

absl::Status Membership::Found(Members& members) const {
  const ClusterOptions& options = context_.options;
  if (stamp_ && options.rebuild == 0) {
    return Error(Code::kFailedPrecondition, "this is a node of the cluster ", stamp_->cluster(),
                 ", of which etcd has nothing under ", Quote(options.prefix),
                 "; check --etcd and --etcd-prefix, or if etcd was lost, see --rebuild");
  }
  if (!stamp_ && options.rebuild > 0) {
    return absl::InvalidArgumentError(
        "these directories were never part of a cluster, so --rebuild cannot start with them");
  }
  cluster::ClusterRecord& record = members.cluster;
  record.set_id(stamp_ ? stamp_->cluster() : Id::Random().Hex());
  record.set_epoch(std::max(absl::ToUnixMillis(absl::Now()), stamp_ ? stamp_->epoch() + 1 : 0));
  record.set_replicas(stamp_ ? stamp_->replicas() : options.replicas.value_or(kDefaultReplicas));
  record.set_awaited(std::max(options.rebuild, 1U));
  members.nodes[context_.id()] = {};
  return absl::OkStatus();
}

absl::Status Membership::Enter(Members& members, const std::string& address) const {
  if (members.revision == 0) RETURN_IF_ERROR(Found(members));
  const cluster::ClusterRecord& record = members.cluster;
  if (stamp_ && stamp_->cluster() != record.id()) {
    return Error(Code::kFailedPrecondition, "this is a node of the cluster ", stamp_->cluster(),
                 ", and etcd has the cluster ", record.id(), " under ",
                 Quote(context_.options.prefix));
  }
  if (!members.nodes.contains(context_.id())) {
    if (stamp_ && stamp_->epoch() == record.epoch()) {
      return absl::FailedPreconditionError(
          "the cluster has forgotten this node; empty its directories, and it joins as a new one");
    }
    if (!stamp_ && !context_.local_stripes.StripesOfManifests().empty()) {
      return absl::FailedPreconditionError(
          "these directories hold checkpoints, which only the first node of a cluster may bring; "
          "start this node before the others, under a new --etcd-prefix");
    }
    if (!stamp_ && context_.options.replicas.value_or(record.replicas()) != record.replicas()) {
      return Error(Code::kInvalidArgument, "the cluster keeps ", record.replicas(),
                   " copies, and --replicas is ", *context_.options.replicas);
    }
    members.nodes[context_.id()].record.set_reported(!stamp_);
    // A node that was down may have missed a change, and copies too many do no harm.
    if (stamp_ && record.awaited() > 0) {
      members.cluster.set_replicas(std::max(record.replicas(), stamp_->replicas()));
    }
  }
  members.nodes[context_.id()].record.set_address(address);
  members.nodes[context_.id()].record.set_zone(context_.options.zone);
  // An older node would take this one's manifests for damaged, so it serves no more after this.
  for (const auto& [id, member] : members.nodes) {
    if (record.format_version() < kFormatVersion && id != context_.id() && members.IsUp(id)) {
      return Error(Code::kFailedPrecondition, "the node ", members.AddressOf(id),
                   " runs an older ckptd, which cannot read format version ", kFormatVersion,
                   "; stop all nodes before you start the first with this ckptd");
    }
  }
  members.cluster.set_format_version(kFormatVersion);
  return absl::OkStatus();
}

absl::Status Membership::ReadStamp() {
  absl::Status failure;
  for (const std::string& path : context_.directories.StampPaths()) {
    cluster::Stamp stamp;
    const absl::StatusOr<bool> parsed = ReadJson(context_.disk, path, stamp);
    if (!parsed.value_or(false) || stamp.cluster().empty() || stamp.replicas() == 0) {
      failure.Update(parsed.ok() ? Error(Code::kDataLoss, path, " is damaged") : parsed.status());
    } else if (!stamp_ || std::pair(stamp.epoch(), stamp.changes()) >
                              std::pair(stamp_->epoch(), stamp_->changes())) {
      stamp_ = std::move(stamp);
    }
  }
  return stamp_ ? absl::OkStatus() : failure;
}

absl::Status Membership::Join(const std::string& address) {
  if (context_.directories.stamped() && !stamp_) RETURN_IF_ERROR(ReadStamp());
  ASSIGN_OR_RETURN(ClusterView view, context_.metadata.ReadMembers());
  const cluster::ClusterRecord before = view.members->cluster;
  if (view.members->stale || (stamp_ && stamp_->cluster() == before.id() &&
                              std::pair(stamp_->epoch(), stamp_->changes()) >
                                  std::pair(before.epoch(), context_.metadata.changes()))) {
    context_.metadata.MarkStale();
    return absl::FailedPreconditionError(
        "etcd is older than what the nodes have seen, as after a restore from a snapshot; start "
        "them with --rebuild, under a new --etcd-prefix");
  }
  if (cluster::StatusReply status;
      view.members->IsUp(context_.id()) && !view.members->IsPresent(context_.self) &&
      context_.peers.Call(context_.id(), cluster::StatusRequest(), status).ok()) {
    return Error(Code::kFailedPrecondition, "these directories are a copy of those of the node ",
                 view.members->AddressOf(context_.id()), "; a new node needs empty ones");
  }

  for (const auto& [id, member] : view.members->nodes) {
    if (cluster::StatusReply status;
        id != context_.id() && member.record.address() == address &&
        context_.peers.Call(id, cluster::StatusRequest(), status).ok()) {
      return Error(Code::kInvalidArgument, "another node is at ", address, "; check --advertise");
    }
  }

  RETURN_IF_ERROR(UnknownAsUnavailable(
      context_.metadata.Amend([&](Members& members) { return Enter(members, address); })));
  ASSIGN_OR_RETURN(view, context_.metadata.ReadMembers());
  const cluster::ClusterRecord& record = view.members->cluster;
  if (context_.options.replicas.value_or(record.replicas()) != record.replicas()) {
    Log(Level::kWarning, "the cluster keeps ", record.replicas(),
        " copies, whatever --replicas says; \"ckpt replicas\" changes that");
  }
  RETURN_IF_ERROR(WriteStamp());
  RETURN_IF_ERROR(context_.directories.MarkClustered());
  context_.metadata.Bind(record, context_.id());
  RETURN_IF_ERROR(KeepPresent());
  thread_ = std::thread([this] {
    while (context_.Pause(kCheckInterval)) KeepPresent().IgnoreError();
  });
  return absl::OkStatus();
}

absl::Status Membership::KeepPresent() {
  if (lease_ != 0 && SteadyNow() - renewed_at_ >= context_.options.node_timeout / 4) {
    ASSIGN_OR_RETURN(const bool alive, context_.etcd.Renew(lease_));
    renewed_at_ = SteadyNow();
    if (!alive) Log(Level::kWarning, "the cluster took this node for dead; joining again");
    if (!alive) lease_ = 0;
  }
  const bool fresh = lease_ == 0;
  if (fresh) {
    ASSIGN_OR_RETURN(lease_, context_.etcd.Grant(context_.options.node_timeout));
    renewed_at_ = SteadyNow();
  }
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  if (!fresh && members->IsPresent(context_.self) &&
      members->Find(context_.id())->presence->stopping() == stopping_) {
    return absl::OkStatus();
  }
  cluster::Presence presence;
  presence.set_incarnation(context_.self.incarnation());
  presence.set_secret(context_.peers.secret());
  presence.set_stopping(stopping_);
  return context_.metadata.Announce(context_.id(), presence, lease_);
}

absl::Status Membership::WriteStamp() {
  const cluster::ClusterRecord record = context_.metadata.CachedMembers()->cluster;
  cluster::Stamp stamp;
  stamp.set_cluster(record.id());
  stamp.set_epoch(record.epoch());
  stamp.set_changes(context_.metadata.changes());
  stamp.set_replicas(record.replicas());
  // Once it has been written, one disk that fails must not keep the node from starting.
  absl::Status failure;
  bool written = false;
  for (const std::string& path : context_.directories.StampPaths()) {
    const absl::Status status = ReplaceJson(context_.disk, path, stamp);
    written = written || status.ok();
    failure.Update(status);
  }
  if (!written || !stamp_) RETURN_IF_ERROR(failure);
  stamp_ = std::move(stamp);
  return absl::OkStatus();
}

void Membership::Stamp() {
  if (stamp_ && context_.metadata.changes() > stamp_->changes()) WriteStamp().IgnoreError();
}

}  // namespace ckptd::server
