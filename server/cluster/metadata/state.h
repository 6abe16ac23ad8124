// What etcd has of a cluster, as plain values, and the questions that can be asked of them.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_STATE_H_
#define CKPTD_SERVER_CLUSTER_METADATA_STATE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/cluster.pb.h"
#include "common/id.h"
#include "common/status.h"
#include "server/catalog/records.h"

namespace ckptd::server {

using Copy = cluster::StripeRecord::Copy;
inline constexpr auto kGood = cluster::StripeRecord::GOOD;
inline constexpr auto kLacking = cluster::StripeRecord::LACKING;
inline constexpr auto kLeaving = cluster::StripeRecord::LEAVING;

// Of a pack or a checkpoint, given the bytes of its id.
std::string StripeOf(absl::string_view id);
Id NewPackId(const std::string& stripe);
// Every node finds the same order of nodes for a subject, and another for the next.
uint64_t Affinity(const std::string& node, const std::string& subject);

struct Member {
  cluster::NodeRecord record;
  std::optional<cluster::Presence> presence;
};

struct Members {
  const Member* Find(const std::string& node) const;
  bool IsUp(const std::string& node) const;
  // It is up, and is not being drained.
  bool Keeps(const std::string& node) const;
  bool IsPresent(const cluster::Owner& owner) const;
  // A node that is down, and whose address another has taken.
  bool IsReplaced(const std::string& node) const;
  // Of the nodes that are up and not stopping, the one that a subject falls to. Empty if none.
  std::string InChargeOf(const std::string& subject) const;
  std::string AddressOf(const std::string& node) const;
  // One that was given none has a zone of its own.
  std::string ZoneOf(const std::string& node) const;

  // How many nodes have yet to say what they hold.
  uint32_t Awaited() const;
  // Unavailable until none has.
  absl::Status CheckReady() const;
  // And while fewer are up than there should be copies. Nothing is deleted then.
  absl::Status CheckEnough() const;

  int64_t revision = 0;  // Of the cluster's record, or 0 if it has none.
  int64_t charged_revision = 0;
  bool stale = false;  // A node has found etcd to be older than what it had seen.
  cluster::ClusterRecord cluster;
  std::map<std::string, Member> nodes;
};

struct RunState {
  using Users = std::map<std::string, std::vector<const cluster::CheckpointRecord*>>;

  bool empty() const;
  // Whether one of its stripes has no good copy.
  bool LacksAStripe(const cluster::CheckpointRecord& record) const;
  // Its files stay, and it is not served: it is set aside, or a rebuild found it without all of its
  // packs, so that it may have been removed, or never committed.
  bool IsWithheld(const cluster::CheckpointRecord& record) const;
  // Without the removed and the withheld ones. After a rebuild a step may have several, and the
  // newest then hides the others.
  Steps ToSteps() const;
  cluster::CheckpointRecord& RecordOf(const v1::Summary& summary);
  // Null if the node has none.
  const Copy* CopyOn(const std::string& stripe, const std::string& node) const;
  // Makes a lacking one if need be.
  Copy& ClaimCopy(const std::string& stripe, const std::string& node);
  std::vector<Copy> CopiesOf(const std::string& stripe) const;
  // With `members`, only those that can be read now.
  uint32_t GoodCopies(const std::string& stripe, const Members* members = nullptr) const;
  // By stripe, with the removed checkpoints.
  Users UsersOfStripes() const;
  // By a reader, or as what a save refers to.
  bool IsInUse(const std::string& checkpoint) const;
  bool IsIntended(const std::string& stripe) const;
  // Of one copy of each.
  std::map<std::string, uint64_t> StripeBytes() const;
  // What counts against its quotas.
  uint64_t QuotaBytes() const;

  std::string run;
  int64_t revision = 0;  // Of its head, or 0 if it has none.
  // By ids in hex.
  std::map<std::string, cluster::IntentRecord> intents;
  std::map<std::string, cluster::HoldRecord> holds;
  std::map<std::string, cluster::CheckpointRecord> checkpoints;
  std::map<std::string, cluster::StripeRecord> stripes;
};

struct RunView {
  std::shared_ptr<const Members> members;
  std::shared_ptr<const RunState> run;

  // The metadata store gives out the same pointers for as long as nothing changes.
  bool operator==(const RunView&) const = default;
};

struct ClusterView {
  int64_t revision = 0;  // Each part is at least this recent.
  std::shared_ptr<const Members> members;
  std::map<std::string, std::shared_ptr<const RunState>> runs;  // By RunKey.
};

std::string HexId(const v1::Summary& summary);
// With the stripes of the root's packs, and that of the manifest itself.
cluster::CheckpointRecord RecordFor(const v1::Root& root, uint64_t manifest_bytes);
// Whether the run's quotas have room for `more` on top of all that is recorded. `own` stands for
// that run in `all`.
absl::Status CheckQuotas(const std::map<std::string, uint64_t>& quotas, const ClusterView& all,
                         const RunState& own, uint64_t more);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_STATE_H_
