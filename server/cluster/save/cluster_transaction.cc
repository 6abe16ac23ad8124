#include "server/cluster/save/cluster_transaction.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "common/digest.h"
#include "common/names.h"
#include "common/text.h"
#include "server/cluster/node/metadata_collector.h"
#include "server/cluster/node/peer_reader.h"

namespace ckptd::server {
namespace {

absl::Status IntentGone() {
  return absl::UnavailableError(
      "the cluster lost touch with the save's coordinator, and gave it up");
}

}  // namespace

ClusterTransaction::ClusterTransaction(NodeContext& context, ClusterManifests& manifests,
                                       v1::BeginSaveRequest request, SaveTarget target,
                                       const Id& id, Charge memory)
    : context_(context),
      manifests_(manifests),
      request_(std::move(request)),
      target_(std::move(target)),
      id_(id),
      metered_(std::ranges::any_of(
          context.quotas, [&](const auto& quota) { return Covers(quota.first, request_.run()); })),
      reference_(context.saves.For(id.Hex())),
      pending_([this] { return FindPrevious(); }, std::move(memory)) {}

absl::Status ClusterTransaction::Open() {
  const absl::MutexLock lock(&mutex_);
  if (opened_) return *opened_;
  charged_ = BytesToReserve(request_);
  absl::Status status = context_.packs.WithDiskRoom([this] { return Plan(); });
  if (status.ok()) status = Charging(charged_, std::bind_front(&ClusterTransaction::Record, this));
  if (status.ok()) status = Enlist();
  return *(opened_ = UnknownAsUnavailable(status));
}

absl::Status ClusterTransaction::Plan() {
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  RETURN_IF_ERROR(members->CheckEnough());
  std::map<std::string, NodeRoom> free;
  uint64_t total = 0;
  std::vector<std::string> reasons;
  for (const auto& [node, status] : AskForStatus(context_.peers, *members)) {
    std::string trouble = status.ok() ? status->trouble() : std::string(status.status().message());
    if (!members->Keeps(node)) trouble = "it is being drained";
    if (trouble.empty()) {
      free[node] = {status->free_bytes(), members->ZoneOf(node)};
      total += status->free_bytes();
    } else {
      reasons.push_back(members->AddressOf(node) + ": " + trouble);
    }
  }
  const uint32_t replicas = members->cluster.replicas();
  if (free.size() < replicas) {
    return Error(Code::kUnavailable, "too few nodes for ", replicas,
                 " copies: ", ListSome(reasons, reasons.size()));
  }
  if (BytesToReserve(request_) > total / replicas) {
    return Error(Code::kResourceExhausted, "no space left on the cluster's disks: ", replicas,
                 " copies of ", FormatBytes(BytesToReserve(request_)), " are to be reserved, and ",
                 FormatBytes(total), " is free");
  }
  for (StripePlan& plan : PlanStripes(free, replicas, Hash(id_.Bytes()).low)) {
    stripes_.push_back({std::move(plan), StripeOf(Id::Random().Bytes())});
  }
  const auto here = std::ranges::max_element(stripes_, {}, [&](const Stripe& one) {
    return std::ranges::count(one.nodes, context_.id());
  });
  stripes_.push_back({{here->nodes, 0}, StripeOf(id_.Bytes())});
  return absl::OkStatus();
}

absl::Status ClusterTransaction::Record(RunState& run, const Members& members) {
  if (!members.IsPresent(context_.self)) return IntentGone();
  const Steps steps = run.ToSteps();
  RETURN_IF_ERROR(CheckTarget(steps, run.run, target_));
  for (auto at = run.intents.begin(); at != run.intents.end();) {
    const cluster::IntentRecord& other = at->second;
    const bool rival = other.attempt() == request_.attempt() && !context_.Owns(other.owner());
    if (rival && request_.world_size() > 1 && members.IsPresent(other.owner())) {
      return absl::UnavailableError("other ranks have begun the save on another node");
    }
    at = rival && other.step() <= target_.step ? run.intents.erase(at) : std::next(at);
  }

  cluster::IntentRecord& intent = run.intents[id_.Hex()];
  *intent.mutable_owner() = context_.self;
  intent.set_attempt(request_.attempt());
  intent.set_step(target_.step);
  intent.set_started_unix_ms(absl::ToUnixMillis(absl::Now()));
  intent.set_world_size(request_.world_size());
  if (metered_) intent.set_charged(BytesToReserve(request_));
  previous_.reset();
  if (!request_.full() && !steps.empty() && !steps.rbegin()->second.only_archived)
    intent.set_base(HexId(previous_.emplace(steps.rbegin()->second.summary)));
  for (const Stripe& stripe : stripes_) {
    intent.add_stripes(stripe.id);
    for (const std::string& node : stripe.nodes) {
      if (!members.Keeps(node)) {
        return Error(Code::kUnavailable, "the node ", members.AddressOf(node),
                     " has just stopped taking copies");
      }
      run.ClaimCopy(stripe.id, node).set_state(kGood);
    }
  }
  return absl::OkStatus();
}

std::vector<std::string> ClusterTransaction::Nodes() const {
  std::set<std::string> nodes;
  for (const Stripe& stripe : stripes_) nodes.insert(stripe.nodes.begin(), stripe.nodes.end());
  return {nodes.begin(), nodes.end()};
}

absl::Status ClusterTransaction::Enlist() {
  const int64_t revision = context_.metadata.Cached(request_.run()).run->revision;
  return ForEachNode(Nodes(), [&](const std::string& node) {
    cluster::EnlistRequest request;
    request.set_run(request_.run());
    request.set_checkpoint(id_.Bytes());
    request.set_revision(revision);
    request.set_metered(metered_);
    for (size_t index = 0; index < stripes_.size(); ++index) {
      if (std::ranges::count(stripes_[index].nodes, node) == 0) continue;
      cluster::EnlistRequest::Duty& duty = *request.add_duties();
      duty.set_index(index);
      duty.set_stripe(stripes_[index].id);
      duty.set_first(stripes_[index].nodes[0] == node);
    }
    cluster::Done done;
    return context_.peers.Call(node, request, done);
  });
}

absl::Status ClusterTransaction::Locate(v1::Placement& placement) {
  RETURN_IF_ERROR(Open());
  const std::shared_ptr<const Members> members = context_.metadata.CachedMembers();
  placement.set_cluster(members->cluster.id());
  placement.mutable_attach()->set_run(request_.run());
  placement.mutable_attach()->set_checkpoint(id_.Bytes());
  for (const Stripe& stripe : std::span(stripes_).first(stripes_.size() - 1)) {
    v1::Placement::Stripe& told = *placement.add_stripes();
    told.set_weight(stripe.weight);
    for (const std::string& node : stripe.nodes) told.add_nodes(members->AddressOf(node));
  }
  return absl::OkStatus();
}

absl::StatusOr<PackLocation> ClusterTransaction::FindRoom(int32_t /*rank*/,
                                                          const v1::Request& /*put*/,
                                                          uint64_t /*bytes*/) {
  return absl::InvalidArgumentError("in a cluster, puts go through attached sessions");
}

std::unique_ptr<PreviousCheckpoint> ClusterTransaction::FindPrevious() {
  if (!previous_) return nullptr;
  absl::StatusOr<Manifest> manifest = manifests_.Open(*previous_);
  if (!manifest.ok()) return nullptr;
  const RunView view = context_.metadata.Cached(request_.run());
  std::vector<bool> present;
  for (const v1::PackRef& pack : manifest->root().packs()) {
    present.push_back(view.run->GoodCopies(StripeOf(pack.id()), view.members.get()) >=
                      view.members->cluster.replicas());
  }
  return std::make_unique<PreviousCheckpoint>(
      *std::move(manifest), std::move(present), [](uint32_t) { return absl::OkStatus(); },
      context_.reference_age);
}

absl::Status ClusterTransaction::Charging(uint64_t bytes, const MetadataStore::Change& change) {
  if (!metered_) return context_.metadata.Update(request_.run(), change);
  const auto checked = [&](RunState& run, const Members& members) {
    ASSIGN_OR_RETURN(const ClusterView all, context_.metadata.ReadAll());
    RunState others = run;
    others.intents.erase(id_.Hex());
    RETURN_IF_ERROR(CheckQuotas(context_.quotas, all, others, bytes));
    return change(run, members);
  };
  // The intent of a save that has just failed takes a moment to go.
  return context_.packs.WithRoom(
      [&] { return context_.metadata.Update(request_.run(), checked, true); });
}

absl::Status ClusterTransaction::Assigned() {
  const absl::MutexLock lock(&mutex_);
  const uint64_t bytes = pending_.owed();
  if (!metered_ || bytes <= charged_) return absl::OkStatus();
  RETURN_IF_ERROR(UnknownAsUnavailable(Charging(bytes, [&](RunState& run, const Members&) {
    if (!run.intents.contains(id_.Hex())) return IntentGone();
    run.intents[id_.Hex()].set_charged(bytes);
    return absl::OkStatus();
  })));
  charged_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::PackRef>> ClusterTransaction::SealReplicas() {
  absl::Mutex mutex;
  std::vector<v1::PackRef> packs;
  std::map<std::string, uint32_t> numbers;
  std::map<uint32_t, std::string> fingerprints;
  const auto take_packs = [&](const std::string& node, const cluster::SealReply& reply) {
    const absl::MutexLock lock(&mutex);
    for (const cluster::SealReply::Sealed& sealed : reply.stripes()) {
      if (fingerprints.try_emplace(sealed.index(), sealed.fingerprint()).first->second !=
          sealed.fingerprint()) {
        return absl::AbortedError("the nodes of a stripe were not sent the same bytes");
      }
      if (stripes_.at(sealed.index()).nodes[0] != node) continue;
      for (const v1::PackRef& pack : sealed.packs()) {
        numbers[pack.id()] = packs.size();
        packs.push_back(pack);
      }
    }
    return absl::OkStatus();
  };
  const auto take_landings = [&](size_t /*index*/, std::span<std::byte> bytes) {
    google::protobuf::Arena arena;
    auto& page = *google::protobuf::Arena::CreateMessage<cluster::Landings>(&arena);
    if (!page.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
      return absl::UnavailableError("a node's account of its puts is malformed");
    const absl::MutexLock lock(&mutex);
    for (const cluster::Landing& landing : page.landings()) {
      const v1::Spot& spot = landing.put().spot();
      if (!numbers.contains(spot.pack()))
        return absl::UnavailableError("a put is in no sealed pack");
      RETURN_IF_ERROR(pending_.Expect(landing.rank(), landing.put()));
      pending_.Landed(landing.put(), numbers.at(spot.pack()), spot.offset());
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ForEachNode(Nodes(), [&](const std::string& node) {
    cluster::SealRequest request;
    request.set_checkpoint(id_.Bytes());
    cluster::SealReply reply;
    RETURN_IF_ERROR(context_.peers.CallPatiently(node, request, reply));
    RETURN_IF_ERROR(take_packs(node, reply));
    Ranges pages;
    for (uint64_t at = 0; const uint32_t size : reply.landing_pages())
      pages.push_back({std::exchange(at, at + size), at});
    cluster::ReadRequest which;
    which.set_landings(id_.Bytes());
    return ReadFromPeer(context_.peers, node, which, pages, take_landings);
  }));
  return packs;
}

absl::StatusOr<cluster::CheckpointRecord> ClusterTransaction::StoreManifest(
    ManifestContent content) {
  const v1::Root root = content.root;
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file,
                   ScratchFileIn(context_.directories.manifests()));
  RETURN_IF_ERROR(WriteManifest(*file, std::move(content)));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  manifests_.Offer(root.summary(), file);
  cluster::KeepRequest request;
  *request.mutable_summary() = root.summary();
  request.set_from(context_.id());
  RETURN_IF_ERROR(ForEachNode(stripes_.back().nodes, [&](const std::string& node) {
    cluster::Done done;
    return context_.peers.CallPatiently(node, request, done);
  }));
  return RecordFor(root, size);
}

absl::StatusOr<std::vector<Removal>> ClusterTransaction::Publish(
    const cluster::CheckpointRecord& record, const std::optional<v1::Parents>& parents,
    RunState& run, const Members& members) const {
  if (run.intents.erase(id_.Hex()) == 0) return IntentGone();
  const Steps steps = run.ToSteps();
  RETURN_IF_ERROR(CheckHistory(steps, run.run, parents));
  RETURN_IF_ERROR(CheckTarget(steps, run.run, target_));
  std::set<std::string> used;
  for (const cluster::CheckpointRecord::Use& use : record.uses()) {
    used.insert(use.stripe());
    if (run.GoodCopies(use.stripe()) < members.cluster.replicas()) {
      return absl::UnavailableError("bytes that the save refers to have just lost a copy");
    }
  }
  std::vector<Removal> superseded = Superseded(steps, record.summary(), target_.replaces, parents);
  for (const Removal& removal : superseded) {
    run.RecordOf(removal.summary).set_set_aside(removal.keep_files);
    run.RecordOf(removal.summary).set_removed(!removal.keep_files);
  }
  run.checkpoints[id_.Hex()] = record;
  for (const Stripe& stripe : stripes_) {
    if (!used.contains(stripe.id)) run.stripes.erase(stripe.id);  // It was sealed with no files.
  }
  return superseded;
}

absl::Status ClusterTransaction::Commit(const v1::Root& header,
                                        const std::optional<v1::Parents>& parents) {
  const LiveReferences::Token interest = std::move(reference_);
  v1::Root root = header;
  RETURN_IF_ERROR(pending_.Close(*root.mutable_summary()));
  ASSIGN_OR_RETURN(std::vector<v1::PackRef> packs, SealReplicas());
  ASSIGN_OR_RETURN(PendingCheckpoint::Finished finished,
                   pending_.Finish(std::move(root), std::move(packs)));
  ASSIGN_OR_RETURN(const cluster::CheckpointRecord record,
                   StoreManifest(std::move(finished.manifest)));

  uint64_t bytes = 0;
  for (const cluster::CheckpointRecord::Use& use : record.uses()) {
    if (std::ranges::count(stripes_, use.stripe(), &Stripe::id) > 0) bytes += use.bytes();
  }
  std::vector<Removal> superseded;
  absl::Status status = Charging(bytes, [&](RunState& run, const Members& members) {
    ASSIGN_OR_RETURN(superseded, Publish(record, parents, run, members));
    return absl::OkStatus();
  });
  if (absl::IsUnknown(status)) {
    const absl::Status recalled = RecallIntent(context_.metadata, request_.run(), id_.Bytes());
    if (absl::IsNotFound(recalled)) return absl::UnavailableError(status.message());
    if (!recalled.ok()) return Annotate(status, "the outcome is unknown");
  } else {
    RETURN_IF_ERROR(status);
  }
  for (const Removal& removal : superseded) LogRemoval(removal);
  CollectNow(context_.metadata, request_.run());
  return absl::OkStatus();
}

absl::Status RecallIntent(MetadataStore& metadata, const std::string& run, const std::string& id) {
  const std::string hex = absl::BytesToHexString(id);
  bool committed = false;
  RETURN_IF_ERROR(metadata.Update(run, [&](RunState& state, const Members& members) {
    committed = state.checkpoints.contains(hex);
    state.intents.erase(hex);
    return members.CheckReady();
  }));
  return committed ? absl::OkStatus() : absl::NotFoundError("the save was not committed");
}

}  // namespace ckptd::server
